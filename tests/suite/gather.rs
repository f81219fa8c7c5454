//! Gathered parameters, and the reduction of gradients.

use std::sync::Arc;
use std::time::Duration;

use orthostep::gather::{Gatherer, Lifetime, Reducer, Reduction};
use orthostep::lab::{self, Array, reference};
use orthostep::transport::{Nccl, Transport};
use orthostep::*;

use crate::support::*;

type Link = Arc<dyn Transport>;

on_each_backend!(
    on_two_ranks,
    any_layout_is_gathered_and_reduced,
    flat_gradients_that_differ_are_reduced_and_stepped,
    misuse_is_refused_and_changes_nothing,
);

const ON_TWO_RANKS: [fn(&Device, Link); 5] = [
    one_user_gives_padded_storage_back,
    the_last_of_two_users_gives_storage_back,
    a_persistent_weight_stays_and_follows_steps,
    storage_outlasts_a_slow_stream,
    |device, link| gathers_and_reduces(device, link, &"fsdp2".parse().unwrap()),
];

fn on_two_ranks(device: &Device) {
    for test in ON_TWO_RANKS {
        on_ranks(2, device, TIME_LIMIT, |_, device, link| test(device, link));
    }
}

/// Starts this same test once for each rank. They share the GPU as the command's ranks do.
#[test]
#[ignore = "needs a GPU"]
fn on_two_cuda_ranks_over_nccl() {
    let Ok(seat) = std::env::var("TEST_SEAT") else {
        let folder = tempfile::tempdir().unwrap();
        let ranks = [0, 1].map(|rank| {
            std::process::Command::new(std::env::current_exe().unwrap())
                .args(["--ignored", "--exact", "gather::on_two_cuda_ranks_over_nccl"])
                .env("TEST_SEAT", format!("{rank}{}", folder.path().display()))
                .env("NCCL_HOSTID", format!("rank-{rank}"))
                .envs([
                    ("NCCL_NET", "Socket"),
                    ("NCCL_SOCKET_IFNAME", "lo"),
                    ("NCCL_IB_DISABLE", "1"),
                ])
                .stdout(std::process::Stdio::piped())
                .spawn()
                .unwrap()
        });
        for rank in ranks {
            assert_says(Finished::from(rank.wait_with_output().unwrap()).stdout, &["ok. 1 passed"]);
        }
        return;
    };
    let (rank, path) = (seat[..1].parse().unwrap(), std::path::Path::new(&seat[1..]).join("id"));
    let share_id = |id: &mut [u8]| {
        if rank == 0 {
            std::fs::write(&path, &id).unwrap();
        }
        let read = |_| {
            std::thread::sleep(Duration::from_millis(100));
            std::fs::read(&path).ok().filter(|bytes| bytes.len() == id.len())
        };
        let shared = (0..600).find_map(read).unwrap();
        id.copy_from_slice(&shared);
        Ok(())
    };
    let device = gpu();
    let link = Arc::new(Nccl::connect(&device, rank, 2, TIME_LIMIT, share_id).unwrap());
    ON_TWO_RANKS.iter().for_each(|test| test(&device, link.clone()));
}

fn shard_of(
    device: &Device,
    link: &Link,
    name: &str,
    whole: &Array,
    sharding: &Sharding,
) -> Parameter {
    let block = whole.block(&sharding.block(&whole.shape, link.rank()).unwrap());
    Parameter::new(name, &block.upload(device).unwrap()).sharded(&whole.shape, sharding.clone())
}

fn flat(link: &Link) -> Sharding {
    Sharding::new(&[link.world_size()], &[Placement::Flat]).unwrap()
}

/// With vectors `a` and `b` of this length, whose values are returned too.
fn gatherer(
    device: &Device,
    link: &Link,
    len: usize,
    lifetime: Lifetime,
) -> (Gatherer, [Array; 2]) {
    let mut gatherer = Gatherer::new(device, link.clone()).unwrap();
    let wholes = [("a", 1), ("b", 2)].map(|(name, seed)| {
        let whole = noise(&[len], seed);
        gatherer.register(&shard_of(device, link, name, &whole, &flat(link)), lifetime).unwrap();
        whole
    });
    (gatherer, wholes)
}

fn one_user_gives_padded_storage_back(device: &Device, link: Link) {
    let (mut gatherer, [a, _]) = gatherer(device, &link, 4097, Lifetime::UntilReleased);
    let weight = gatherer.gather("a", 1).unwrap().remove(0).wait(device).unwrap();
    assert_eq!((weight.shape(), weight.to_f32().unwrap()), (&[4097][..], a.values()));
    assert_eq!(gatherer.ledger().gathered_bytes, 4 * 4098);
    weight.release();
    assert_eq!((gatherer.ledger().gathered_bytes, gatherer.ledger().spare_bytes), (0, 4 * 4098));
    gatherer.trim().unwrap();
    assert_eq!(gatherer.ledger().spare_bytes, 0);
}

fn the_last_of_two_users_gives_storage_back(device: &Device, link: Link) {
    let (mut gatherer, [a, b]) = gatherer(device, &link, 3, Lifetime::UntilReleased);
    let mut users = gatherer.gather("a", 2).unwrap().into_iter().map(|u| u.wait(device).unwrap());
    users.next().unwrap().release();
    assert_eq!(gatherer.ledger().gathered_bytes, 16);
    let other = gatherer.gather("b", 1).unwrap().remove(0).wait(device).unwrap();
    assert_eq!(other.to_f32().unwrap(), b.values());
    assert_eq!(users.next().unwrap().to_f32().unwrap(), a.values());
    other.release();
    assert_eq!(gatherer.ledger().gathered_bytes, 0);
}

fn a_persistent_weight_stays_and_follows_steps(device: &Device, link: Link) {
    let problem = problem(&[("w", &[2, 2])]);
    let (entry, sharding) = (&problem.model.tensors[0], flat(&link));
    let parameter = shard_of(device, &link, "w", &problem.weight(entry).unwrap(), &sharding);
    let mut gatherer = Gatherer::new(device, link.clone()).unwrap();
    gatherer.register(&parameter, Lifetime::Persistent).unwrap();
    let mut look = || {
        let weight = gatherer.gather("w", 1).unwrap().remove(0).wait(device).unwrap();
        let seen = (weight.address(), weight.to_f32().unwrap());
        weight.release();
        assert_eq!(gatherer.ledger().gathered_bytes, 16);
        seen
    };
    let (address, before) = look();
    assert_eq!(look(), (address, before.clone()));
    assert_eq!(before, problem.weight(entry).unwrap().values());

    let builder = Optimizer::builder(device).transport(link.clone());
    let mut optimizer =
        builder.group(Group::new(Options::default(), vec![parameter])).build().unwrap();
    for step in 0..2 {
        let whole = problem.gradient(step, entry).unwrap().unwrap();
        let gradient = whole.block(&sharding.block(&[2, 2], link.rank()).unwrap());
        assert_eq!(
            optimizer.step(&[Some(&gradient.upload(device).unwrap())]),
            Ok(Outcome::Stepped)
        );
    }
    let after = reference::run(&problem, true).unwrap().tensors["w"].weight.values();
    assert_eq!(look(), (address, after));
}

fn storage_outlasts_a_slow_stream(device: &Device, link: Link) {
    let (mut gatherer, [a, b]) = gatherer(device, &link, 4097, Lifetime::UntilReleased);
    let (slow, copy) = (another(device), Tensor::zeros(device, DType::F32, &[4097]).unwrap());
    device.synchronize().unwrap();
    let weight = gatherer.gather("a", 1).unwrap().remove(0).wait(&slow).unwrap();
    lab::pause(&slow, Duration::from_millis(500)).unwrap();
    weight.copy_to(&copy).unwrap();
    let address = weight.address();
    weight.release();

    let next = gatherer.gather("b", 1).unwrap().remove(0).wait(device).unwrap();
    assert_eq!((next.address(), next.to_f32().unwrap()), (address, b.values()));
    slow.synchronize().unwrap();
    assert_eq!(copy.to_f32().unwrap(), a.values());
}

/// The oracle's reduction of one gradient from each rank, and this rank's own.
fn contributions(link: &Link, dtype: DType, shape: &[usize], divisor: f32) -> (Array, Array) {
    let mut all: Vec<_> =
        (0..link.world_size()).map(|rank| Array::noise(dtype, shape, rank as u64, 1.0)).collect();
    let values: Vec<_> = all.iter().map(Array::to_ndarray).collect();
    let views: Vec<_> = values.iter().map(|values| values.view()).collect();
    let reduced = orthostep_oracle::reduce(&views, divisor).unwrap();
    (Array::from_ndarray(DType::F32, &reduced), all.remove(link.rank()))
}

fn gathers_and_reduces(device: &Device, link: Link, layout: &Layout) {
    let tensors: [(&str, &[usize], Route); 5] = [
        ("wo", &[13, 10], Route::Matrix),
        ("row", &[1, 9], Route::Matrix),
        ("experts.w1", &[2, 7, 6], Route::Stack),
        ("scalar", &[], Route::AdamW),
        ("empty", &[0, 3], Route::Matrix),
    ];
    let (mut gatherer, mut all) = (Gatherer::new(device, link.clone()).unwrap(), Vec::new());
    for (name, shape, route) in &tensors {
        let sharding = layout.sharding(name, shape, route).unwrap();
        let whole = Array::noise(DType::Bf16, shape, 7, 1.0);
        let parameter = shard_of(device, &link, name, &whole, &sharding);
        gatherer.register(&parameter, Lifetime::UntilReleased).unwrap();
        all.push((parameter, whole, sharding.block(shape, link.rank()).unwrap()));
    }
    let pending = gatherer.prefetch(&tensors.each_ref().map(|tensor| (tensor.0, 1))).unwrap();
    for (users, (_, whole, _)) in pending.into_iter().flatten().zip(&all) {
        assert_eq!(users.wait(device).unwrap().to_f32().unwrap(), whole.values(), "{layout}");
    }

    let parameters: Vec<_> = all.iter().map(|(parameter, ..)| parameter.clone()).collect();
    for (dtype, reduction, divisor) in
        [(DType::F32, Reduction::Sum, 1), (DType::Bf16, Reduction::Mean, link.world_size())]
    {
        let mut reducer =
            Reducer::new(device, link.clone(), &parameters, dtype, reduction).unwrap();
        for ((name, shape, _), (.., block)) in tensors.iter().zip(&all) {
            let (expected, own) = contributions(&link, dtype, shape, divisor as f32);
            let reduced = Tensor::zeros(device, DType::F32, &block.shape()).unwrap();
            reducer.reduce(name, &own.upload(device).unwrap(), &reduced).unwrap();
            assert_eq!(
                Array::download(&reduced).unwrap(),
                expected.block(block),
                "{layout} {name}"
            );
        }
    }
}

fn any_layout_is_gathered_and_reduced(device: &Device) {
    for layout in ["single", "dp3", "fsdp3", "zero5", "hsdp2x2", "fsdp4_ep2", "fsdp3_tp2"] {
        let layout: Layout = layout.parse().unwrap();
        on_ranks(layout.world_size(), device, TIME_LIMIT, |_, device, link| {
            gathers_and_reduces(device, link, &layout)
        });
    }
}

fn flat_gradients_that_differ_are_reduced_and_stepped(device: &Device) {
    on_ranks(3, device, TIME_LIMIT, |rank, device, link| {
        let (sum, own) = contributions(&link, DType::F32, &[4, 4], 1.0);
        let expected = Array { bytes: step_alone(&Device::cpu(), "w", &sum), ..sum };
        let [weight, reduced] = [(); 2].map(|()| Tensor::zeros(device, DType::F32, &[6]).unwrap());
        let parameters = vec![Parameter::new("w", &weight).sharded(&[4, 4], flat(&link))];
        let reducer = Reducer::new(device, link.clone(), &parameters, DType::F32, Reduction::Sum);
        reducer.unwrap().reduce("w", &own.upload(device).unwrap(), &reduced).unwrap();

        let builder = Optimizer::builder(device).transport(link.clone());
        let mut optimizer =
            builder.group(Group::new(Options::default(), parameters)).build().unwrap();
        assert_eq!(optimizer.step(&[Some(&reduced)]), Ok(Outcome::Stepped));
        let block = flat(&link).block(&[4, 4], rank).unwrap();
        assert_eq!(Array::download(&weight).unwrap(), expected.block(&block));
    });
}

fn misuse_is_refused_and_changes_nothing(device: &Device) {
    on_ranks(2, device, TIME_LIMIT, |rank, device, link| {
        let (mut gatherer, [a, _]) = gatherer(device, &link, 4, Lifetime::Persistent);
        let shard = |name, len| shard_of(device, &link, name, &noise(&[len], 0), &flat(&link));
        assert_refused(
            gatherer.register(&shard("a", 4), Lifetime::Persistent),
            &["tensor a", "already"],
        );
        assert_refused(
            gatherer.register(&shard("c", 4 + rank), Lifetime::Persistent),
            &["[4]", "[5]"],
        );
        assert_refused(gatherer.gather("c", 1), &["tensor c", "not registered"]);
        assert_refused(gatherer.gather("a", 0), &["users"]);
        assert_refused(gatherer.prefetch(&[("a", 1), ("a", 1)]), &["twice"]);
        let held = gatherer.gather("a", 1).unwrap().remove(0).wait(device).unwrap();
        gatherer.invalidate().unwrap();
        assert_refused(gatherer.gather("a", 1), &["not yet released"]);
        assert_eq!(held.to_f32().unwrap(), a.values());

        let mut reducer =
            Reducer::new(device, link.clone(), &[shard("a", 4)], DType::F32, Reduction::Sum)
                .unwrap();
        let [whole, block] = [4, 2].map(|len| Tensor::zeros(device, DType::F32, &[len]).unwrap());
        assert_refused(reducer.reduce("b", &whole, &block), &["tensor b"]);
        assert_refused(reducer.reduce("a", &block, &block), &["its gradient", "[4]"]);
        assert_refused(reducer.reduce("a", &whole, &whole), &["its block", "[2]"]);
        reducer.reduce("a", &whole, &block).and_then(|()| device.synchronize()).unwrap();
    });
}
