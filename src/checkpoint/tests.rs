//! State with a value for each row or column, which no shipped rule has yet.

use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::memory::Store;
use crate::op::Role;
use crate::rule::{self, Rule, StateBuffer};
use crate::transport::{Local, ProcessGroup, Transport};
use crate::{DType, Device, Offload, Placement, Route};

/// Runs `work` on each rank's state for a stack of two 6 by 4 matrices, cut by rows and offloaded.
fn on_ranks(count: usize, extent: Extent, work: impl Fn(&[LocalTensor], Ranks) + Sync) {
    let buffer =
        StateBuffer { name: "momentum", role: Role::State(0), dtype: |_| DType::F32, extent };
    let rule: &Rule = Box::leak(Box::new(Rule { state: vec![buffer].leak(), ..*rule::ALL[0] }));
    let (device, options) = (Device::cpu(), &Options::default());
    let sharding = Sharding::new(&[count], &[Placement::Shard(1)]).unwrap();
    let spec = TensorSpec::new("w", &[2, 6, 4], DType::F32, Route::Stack, sharding, options);
    let specs = [TensorSpec { rule, state: vec![(&rule.state[0], DType::F32)], ..spec }];
    let rank = |local: Local| {
        let world =
            ProcessGroup::new(&device, Some(Arc::new(local) as Arc<dyn Transport>)).unwrap();
        let weights = [Tensor::zeros(&device, DType::F32, &[2, 6 / count, 4]).unwrap()];
        let store = Store::new(&device, &specs, &weights, Offload::All, None).unwrap();
        let held =
            LocalTensor { spec: &specs[0], options, weight: &weights[0], state: &store.states[0] };
        work(&[held], Ranks { own: &world, all: &world });
    };
    let locals = Local::group(count, Duration::from_secs(60));
    std::thread::scope(|scope| locals.into_iter().for_each(|it| drop(scope.spawn(|| rank(it)))));
}

#[rstest::rstest]
#[case(Extent::Row, 12)]
#[case(Extent::Column, 8)]
fn every_rank_has_it_whole_and_it_survives_another_layout(#[case] extent: Extent, #[case] len: u8) {
    let (folder, values) = (tempfile::tempdir().unwrap(), Vec::from_iter((1..=len).map(f32::from)));
    on_ranks(2, extent, |held, ranks| {
        assert!(!held[0].state.momentum.memory().is_pinned());
        held[0].state.momentum.write_bytes(bytemuck::cast_slice(&values)).unwrap();
        save(folder.path(), held, None, false, &Device::cpu(), ranks).unwrap();
    });
    on_ranks(3, extent, |held, ranks| {
        Reader::open(folder.path(), held, LoadScope::Everything, ranks).unwrap().read().unwrap();
        assert_eq!(held[0].state.momentum.to_f32().unwrap(), values);
    });
}

#[test]
fn a_split_has_it_for_each_piece() {
    let (route, whole) =
        ("matrix:transposed:4,6".parse().unwrap(), Sharding::replicated(1).unwrap());
    let spec = TensorSpec::new("w", &[3, 10], DType::F32, route, whole, &Options::default());
    assert_eq!([Extent::Row, Extent::Column].map(|it| spec.state_shape(it, &[])), [[10], [6]]);
}
