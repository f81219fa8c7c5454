//! The sweep can fail: each of these plants a fault, and requires it to be caught and located.

use std::time::Duration;

use crate::lab::{Ending, Mismatch, Model, Problem, World, reference};
use crate::plan::{Plan, Queue, Work};
use crate::{Device, Options, Route, Settings};

/// Under `fsdp4`, each rank has 4 rows of each matrix, and owns one of the four.
fn problem() -> Problem {
    Problem::random(
        Model::of(&["a", "b", "c", "d"].map(|name| (name, &[16, 24][..]))),
        &Options::default(),
        2,
        0,
    )
}

fn run(problem: &Problem, seed: u64, plant: impl Fn(usize, &mut Plan) + Sync) -> Vec<Ending> {
    let world = World::local(&Device::cpu(), Duration::from_secs(60)).shuffled(seed);
    world.run_faulty(problem, &"fsdp4".parse().unwrap(), &Settings::default(), plant).unwrap()
}

fn judge(ranks: &[Ending]) -> Option<Mismatch> {
    reference::run(&problem(), true)
        .unwrap()
        .first_mismatch(ranks, &problem().model, &"fsdp4".parse().unwrap())
        .unwrap()
}

#[track_caller]
fn assert_at(
    mismatch: Option<Mismatch>,
    tensor: &str,
    part: &str,
    rank: usize,
    coordinate: [usize; 2],
) {
    let found = mismatch.expect("the fault is caught");
    assert_eq!(
        (found.tensor.as_str(), found.part, found.rank, &found.coordinate[..]),
        (tensor, part, rank, &coordinate[..]),
        "{found}"
    );
}

#[test]
fn a_dropped_wait() {
    // Rank 2 no longer waits for the gather before it puts its matrix together.
    let drop_wait = |rank, plan: &mut Plan| {
        let waiting =
            plan.ops.iter_mut().find(|op| op.queue() == Queue::Compute && !op.waits.is_empty());
        waiting.filter(|_| rank == 2).into_iter().for_each(|op| op.waits.clear());
    };
    assert!((0..3).all(|seed| judge(&run(&problem(), seed, |_, _| {})).is_none()));
    let caught: Vec<_> =
        (0..8).filter_map(|seed| judge(&run(&problem(), seed, drop_wait))).collect();
    // In some orders it also overwrites what it has yet to send, which spoils the others' matrices.
    assert_at(caught.into_iter().find(|found| found.tensor == "c"), "c", "weight", 0, [0, 0]);
}

#[test]
fn a_shifted_shard() {
    // Rank 1 puts the last part that it gathers one row too high.
    let shift = |rank, plan: &mut Plan| {
        let copy = plan.ops.iter_mut().find_map(|op| {
            if let Work::Copy(moves) = &mut op.work { moves.last_mut() } else { None }
        });
        copy.filter(|_| rank == 1)
            .into_iter()
            .for_each(|item| item.target.start -= item.target.stride);
    };
    assert_at(judge(&run(&problem(), 0, shift)), "b", "weight", 0, [0, 0]);

    // Rank 3 applies its part of U one row too low.
    let shift = |rank, plan: &mut Plan| {
        if let (3, Some(Work::Update(items))) = (rank, plan.ops.last_mut().map(|op| &mut op.work)) {
            items[0].span.elements.start += 24;
        }
    };
    assert_at(judge(&run(&problem(), 0, shift)), "a", "weight", 3, [12, 0]);
}

#[test]
fn an_iteration_on_each_shard_alone() {
    let mut per_shard = problem();
    per_shard.model.tensors[1].route = Route::FusedMatrix(vec![4; 4]);
    assert_at(judge(&run(&per_shard, 0, |_, _| {})), "b", "weight", 0, [0, 0]);
}

#[test]
fn one_flipped_bit() {
    let mut ranks = run(&problem(), 0, |_, _| {});
    ranks[2].tensors.get_mut("d").unwrap().momentum.bytes[4 * (24 + 7)] ^= 1;
    assert!(judge(&ranks).unwrap().detail.starts_with("1 value(s) differ, first at [9, 7]"));
    assert_at(judge(&ranks), "d", "momentum", 2, [9, 7]);
}
