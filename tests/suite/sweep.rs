//! Parity: each case of the table, and random meshes, shapes, chunks and orders of execution.

use orthostep::lab::forecast::Setup;
use orthostep::lab::parity::{ParityCheck, ParityTarget, Sweep};
use orthostep::lab::{Entry, Model, Problem, RankRunner, reference};
use orthostep::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use rstest::rstest;

use crate::support::*;

fn sweep(model: &str) -> Sweep {
    Sweep {
        model: Model::built_in(model).unwrap(),
        options: Options::default(),
        settings: Settings::default(),
        steps: 2,
        seed: 0,
    }
}

fn assert_equal(
    sweep: &Sweep,
    world: &RankRunner,
    standard: ParityTarget,
    wanted: impl Fn(&str) -> bool,
) -> usize {
    let mut check = ParityCheck::new(sweep, world, standard);
    let cases: Vec<_> =
        sweep.table().unwrap().0.into_iter().filter(|case| wanted(&case.name)).collect();
    for case in &cases {
        assert_eq!(check.run(case).unwrap().unwrap().mismatch, None, "{}", case.name);
    }
    cases.len()
}

#[rstest]
fn each_case_equals_the_oracle(
    #[values(
        "experts/dp8",
        "experts/fsdp8",
        "experts/hsdp2x4",
        "experts/fsdp8_ep8",
        "experts/fsdp8_ep2",
        "experts/fsdp8_ep4",
        "experts/hsdp_ep2",
        "2-experts/fsdp8_ep2",
        "2-experts/hsdp_ep2",
        "uneven/fsdp8",
        "splits/single",
        "splits/fsdp3",
        "splits/fsdp2_tp2",
        "stages/pp2_hsdp2x2",
        "more/single",
        "more/fsdp3",
        "more/fsdp7",
        "more/fsdp4_tp2",
        "more/hsdp2x2_tp2",
        "more/zero3",
        "more/zero8",
        "per-replica/hsdp2x4",
        "all-gather/fsdp8_ep2",
        "qk-clip/fsdp3",
        "qk-clip/fsdp4_tp2",
        "qk-clip-latent/zero7",
        "bf16/fsdp8",
        "bf16-masters/hsdp2x4",
        "offload-all/fsdp4_tp2",
        "offload-all/zero3",
        "offload-switched/hsdp2x4",
        "resume-offloaded/fsdp3",
        "offload-state/single",
        "offload-state/fsdp8_ep2",
        "resume/fsdp8_ep2",
        "resume-stages/fsdp4_tp2"
    )]
    name: &str,
) {
    let sweep = sweep("tiny-moe");
    assert_eq!(sweep.table().unwrap().0.len(), 36, "a new case belongs in the list above");
    assert_eq!(
        assert_equal(
            &sweep,
            &RankRunner::local(&Device::cpu(), TIME_LIMIT).shuffled(1),
            ParityTarget::Oracle,
            |case| case == name
        ),
        1
    );
}

#[test]
#[ignore = "needs a GPU"]
fn every_case_equals_the_oracle_on_cuda() {
    assert_eq!(
        assert_equal(
            &sweep("tiny-moe"),
            &RankRunner::local(&gpu(), TIME_LIMIT),
            ParityTarget::Oracle,
            |_| true
        ),
        36
    );
}

#[test]
fn a_card_that_rounds_otherwise_is_held_to_one_rank_and_to_f64() {
    let (mut sweep, world) = (sweep("tiny-moe"), RankRunner::local(&Device::cpu(), TIME_LIMIT));
    assert_eq!(
        assert_equal(&sweep, &world, ParityTarget::SingleRank, |case| [
            "uneven/fsdp8",
            "more/zero3"
        ]
        .contains(&case)),
        2
    );
    // Updates this small are lost in the rounding of f32 weights.
    sweep.options.lr = 1e-9;
    let verdict = ParityCheck::new(&sweep, &world, ParityTarget::SingleRank)
        .run(&sweep.case(&"fsdp2".parse().unwrap()));
    assert_says(verdict.unwrap().unwrap().mismatch.unwrap(), &["from f64"]);
}

/// A tensor with any route, on any mesh of these axes, with its ranks in any order.
fn tensor(axes: Vec<usize>) -> impl Strategy<Value = Entry> {
    let ranks: Vec<usize> = (0..axes.iter().product()).collect();
    let choices = (prop::collection::vec(0..8usize, 3), any::<bool>(), 0..6u8, any::<bool>());
    (
        prop::collection::vec(prop_oneof![30 => 1..12usize, 1 => Just(0)], 1..5),
        Just(axes).prop_shuffle(),
        Just(ranks).prop_shuffle(),
        choices,
    )
        .prop_map(|(shape, mesh, ranks, (dimensions, strided, kind, bf16))| {
            let split =
                |axis: usize| (dimensions[axis] < 6).then_some(dimensions[axis] % shape.len());
            let placement = |axis: usize| match split(axis) {
                _ if dimensions[0] == 7 => {
                    if axis + 1 == mesh.len() {
                        Placement::Flat
                    } else {
                        Placement::Replicate
                    }
                }
                None => Placement::Replicate,
                Some(dimension) if strided => {
                    let split_factor = (axis + 1..mesh.len())
                        .filter(|&other| split(other) == Some(dimension))
                        .map(|other| mesh[other])
                        .product();
                    Placement::StridedShard { dimension, split_factor }
                }
                Some(dimension) => Placement::Shard(dimension),
            };
            let sharding =
                Sharding::new(&mesh, &(0..mesh.len()).map(placement).collect::<Vec<_>>()).unwrap();
            let halves = |rows: usize| vec![rows / 3, rows - rows / 3];
            let route = match kind {
                _ if shape.len() == 1 => Route::AdamW,
                0 => Route::FusedMatrix(halves(shape[0])),
                1 => Route::FusedStack(halves(shape[shape.len() - 2])),
                2 | 3 => Route::Stack,
                _ => Route::Matrix,
            };
            let dtype = if bf16 { DType::Bf16 } else { DType::F32 };
            Entry {
                route,
                dtype,
                sharding: Some(sharding.with_ranks(&ranks).unwrap()),
                ..Entry::new("", &shape)
            }
        })
}

fn random_meshes_hold_parity(device: &Device) {
    let meshes = prop::collection::vec(1..4usize, 1..4)
        .prop_filter("few threads", |axes| axes.iter().product::<usize>() <= 12);
    let tensors = meshes.prop_flat_map(|axes| prop::collection::vec(tensor(axes), 1..6));
    let pipeline = (
        prop::option::of(1..6usize),
        prop::option::of(0..4usize),
        prop::sample::select(Mode::ALL),
        prop::sample::select(&[0, 3000, 6000, 20_000, 1 << 30][..]),
        prop::sample::select(Offload::ALL),
    );
    let cases = if backend_name(device) == "cuda" { 60 } else { 500 };
    let mut runner = TestRunner::new_with_rng(
        Config { cases, failure_persistence: None, ..Config::default() },
        TestRng::deterministic_rng(RngAlgorithm::ChaCha),
    );

    let result = runner.run(&(tensors, pipeline, any::<u64>()), |(mut tensors, pipeline, seed)| {
        let settings = with(|s: &mut Settings| {
            (s.chunk_size, s.warmup_step, s.mode, s.workspace_bytes, s.offload) = pipeline
        });
        tensors.iter_mut().enumerate().for_each(|(index, entry)| entry.name = format!("t{index}"));
        let layout: Layout =
            format!("dp{}", tensors[0].sharding.as_ref().unwrap().world_size()).parse().unwrap();
        let options = with(|options: &mut Options| {
            (options.iteration.steps, options.master_weights) = (3, seed % 2 == 0)
        });
        let problem = Problem::random(Model { tensors }, &options, 2, seed);

        Setup { model: &problem.model, layout: &layout, options: &[options], settings: &settings }
            .check(None)
            .unwrap();
        let ranks = RankRunner::local(device, TIME_LIMIT)
            .shuffled(seed)
            .run(&problem, &layout, &settings)
            .unwrap();
        let mismatch =
            reference::run(&problem, true).unwrap().first_mismatch(&ranks, &problem.model, &layout);
        prop_assert_eq!(mismatch, Ok(None));
        Ok(())
    });
    result.unwrap();
}

on_each_backend!(random_meshes_hold_parity);

/// Each rank's matrices, operations, bytes sent and workspace.
fn totals(model: &str, layout: &str, mode: Mode) -> Vec<orthostep::lab::forecast::RankForecast> {
    let (model, layout, settings) = (
        &Model::built_in(model).unwrap(),
        &layout.parse().unwrap(),
        &with(|settings: &mut Settings| settings.mode = mode),
    );
    Setup { model, layout, options: &[Options::default()], settings }.totals().unwrap()
}

#[rstest]
#[case("llama-3-8b", "fsdp8", 224)]
#[case("llama-3-8b", "dp8", 224)]
#[case("llama-3-8b", "hsdp2x2_tp2", 224)]
#[case("qwen3-30b-a3b", "hsdp2x16_ep8", 48 * (5 + 3 * 128))]
#[case("deepseek-v3", "fsdp1024_ep64", 61 * 5 + 3 * 3 + 58 * (4 + 3 * 256))]
fn each_matrix_is_iterated_once_and_the_load_is_even(
    #[case] model: &str,
    #[case] layout: &str,
    #[case] matrices: usize,
) {
    let ranks = totals(model, layout, Mode::Pipeline);
    assert_eq!(ranks.iter().map(|rank| rank.matrices).sum::<usize>(), matrices);
    let mean = ranks.iter().map(|rank| rank.flops).sum::<f64>() / ranks.len() as f64;
    assert!(ranks.iter().all(|rank| rank.flops <= 1.05 * mean));
    assert!(
        model == "deepseek-v3" || ranks.iter().all(|rank| rank.ledger.workspace_bytes() <= 1 << 30)
    );
}

#[test]
fn modes_trade_work_for_traffic() {
    let sums = |layout, mode| {
        totals("llama4-debug", layout, mode)
            .iter()
            .fold((0, 0), |sum, rank| (sum.0 + rank.matrices, sum.1 + rank.sent_bytes))
    };
    let (once, _) = sums("single", Mode::Pipeline);
    assert_eq!(sums("dp8", Mode::PerReplica), (8 * once, 0));
    assert_eq!(sums("hsdp2x4", Mode::PerReplica), (2 * once, 2 * sums("fsdp4", Mode::Pipeline).1));
    assert_eq!(sums("fsdp8", Mode::AllGather).0, 8 * once);
}

#[test]
fn experts_that_live_whole_cost_no_traffic() {
    let (model, layout) =
        (&Model::of(&[("experts.w1", &[16, 64, 32])]), &"fsdp8_ep4".parse().unwrap());
    let ranks =
        Setup { model, layout, options: &[Options::default()], settings: &Settings::default() }
            .totals()
            .unwrap();
    assert!(ranks.iter().all(|rank| (rank.matrices, rank.exchanges) == (2, 0)));
}
