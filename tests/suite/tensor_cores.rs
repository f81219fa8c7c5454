//! Ampere's rounding, and the choice between it and Hopper's.

use std::fs;

use orthostep::lab::reference;
use orthostep::*;
use rstest::rstest;
use serde_json::Value;

use crate::command::Folder;
use crate::digests::recorded;
use crate::support::*;

fn ampere() -> Device {
    Device::cpu().with_tensor_core(TensorCore::Ampere).unwrap()
}

#[rstest]
fn the_cpu_equals_the_oracle_and_differs_from_hopper(
    #[values("single", "fsdp3", "pp2_hsdp2x2_tp2")] layout: &str,
) {
    let problem = with_masters(2);
    let (found, hopper) =
        (run(&ampere(), &problem, layout), reference::run(&problem, true).unwrap());
    for (name, state) in &found.tensors {
        // AdamW has no products.
        assert_eq!(*state == hopper.tensors[name], name.ends_with("norm"), "{name}");
    }
}

#[test]
fn ranks_that_round_differently_are_refused() {
    on_ranks(2, &Device::cpu(), TIME_LIMIT, |rank, hopper, transport| {
        let device = if rank == 1 { ampere() } else { hopper.clone() };
        let weight = Tensor::zeros(&device, DType::F32, &[4, 6]).unwrap();
        let parameter =
            Parameter::new("w", &weight).sharded(&[4, 6], Sharding::replicated(2).unwrap());
        let group = Group::new(Options::default(), vec![parameter]);
        assert_refused(
            Optimizer::builder(&device).transport(transport).group(group).build(),
            &["rank 0 has hopper tensor cores", "rank 1 has ampere tensor cores"],
        );
    });
}

#[rstest]
fn commands_follow_the_flag_and_say_so(
    #[values("step --model tiny-moe --steps 1", "orthogonalize large --out out")] command: &str,
) {
    let folder = Folder::new();
    lab::files::write(&folder.path("large"), &[("w", &noise(&[64, 200], 1))], None).unwrap();
    let digest = |flags: &str, name: &str| {
        let record = &folder.run(&format!("{command} --json {flags}")).records()[0];
        assert_eq!(record["tensor_core"], name, "{flags}");
        record["digest"].clone()
    };
    let (hopper, ampere) =
        (digest("--backend cpu", "hopper"), digest("--backend cpu --tensor-core ampere", "ampere"));
    assert_ne!(hopper, ampere);
    assert_eq!(digest("--backend oracle --tensor-core hopper", "hopper"), hopper);
    assert_eq!(digest("--backend oracle --tensor-core ampere", "ampere"), ampere);
}

#[test]
fn parity_holds_processes_to_the_oracle_of_the_flag() {
    let command =
        "parity --json --backend cpu --transport tcp --tensor-core ampere --layouts fsdp2";
    let record = &Finished::of(&mut orthostep(command)).records()[0];
    assert_eq!((&record["equal"], &record["against"]), (&true.into(), &"oracle".into()));
    assert_eq!(record["environment"]["tensor_core"], "ampere");
    assert_ne!(record["digest"], recorded("tiny-moe"));
}

#[rstest]
fn a_checkpoint_names_its_rounding_and_the_command_resumes_with_it(
    #[values("oracle", "cpu --layout fsdp2")] backend: &str,
) {
    let folder = Folder::new();
    fs::write(folder.path("model.json"), r#"{"w": [64, 200]}"#).unwrap();
    let step = |flags: &str| {
        folder.run(&format!("step --json --model model.json --backend {backend} {flags}"))
    };
    let digest = |finished: &Finished| finished.records()[0]["digest"].clone();
    let saved_as = |name: &str| {
        let manifest: Value =
            serde_json::from_slice(&folder.read(&format!("{name}/manifest.json"))).unwrap();
        manifest["contents"]["tensor_core"].clone()
    };
    let unbroken = digest(&step("--steps 2 --tensor-core ampere"));
    step("--steps 1 --tensor-core ampere --save first").records();
    assert_eq!(saved_as("first"), "ampere");
    assert_eq!(digest(&step("--steps 1 --resume first")), unbroken);

    let changed = step("--steps 1 --resume first --tensor-core hopper --save second");
    assert_ne!(digest(&changed), unbroken);
    assert_says(changed.stderr, &["rounded as ampere"]);
    assert_eq!(saved_as("second"), "hopper");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_has_one_tensor_core_and_refuses_the_other() {
    let own = tensor_core(&gpu());
    for &wanted in TensorCore::ALL {
        let finished = Finished::of(&mut orthostep(&format!(
            "step --json --model tiny-moe --backend cuda --tensor-core {wanted}"
        )));
        if wanted == own {
            assert_eq!(finished.records()[0]["tensor_core"], own.name());
        } else {
            assert_eq!(finished.status, Some(2));
            assert_says(finished.stderr, &[&format!("rounds as {own}, not as {wanted}")]);
        }
    }
    assert_says(Finished::of(&mut orthostep("doctor")).stdout, &[&format!("--tensor-core {own}")]);
}
