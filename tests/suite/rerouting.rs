//! Loads a checkpoint whose routes are not those that the rules give today.

use orthostep::*;

use crate::support::*;

fn build(routing: Routing, name: &str) -> Optimizer {
    let weight = Tensor::zeros(&Device::cpu(), DType::F32, &[3, 12, 8]).unwrap();
    let mut group = Group::new(Options::default(), vec![Parameter::new(name, &weight)]);
    group.routing = routing;
    Optimizer::builder(&Device::cpu()).group(group).build().unwrap()
}

#[test]
fn state_that_fits_is_loaded_in_place() {
    let (folder, name) = (tempfile::tempdir().unwrap(), "lm_head.weight");
    let old = with(|routing: &mut Routing| routing.overrides.push((name.into(), Route::Matrix)));
    build(old, name).save(folder.path()).unwrap();
    let mut resumed = build(Routing::default(), name);
    let before = resumed.state(name).unwrap().momentum.clone();
    resumed.load(folder.path()).unwrap();
    assert_eq!(resumed.route(name), Some(&Route::Matrix));
    assert_eq!(resumed.state(name).unwrap().momentum.address(), before.address());
}

#[test]
fn an_expert_key_is_not_overruled() {
    let (folder, name) = (tempfile::tempdir().unwrap(), "bank.w");
    build(Routing::default(), name).save(folder.path()).unwrap();
    let keyed = with(|routing: &mut Routing| routing.expert_keys.push("bank".into()));
    assert_refused(build(keyed, name).load(folder.path()), &[name, "saved with route matrix"]);
}
