//! The sweep can fail: each of these plants a fault, and requires it to be caught and located.

use std::time::Duration;

use super::reference;
use crate::inspect::{Plan, Queue, Work};
use crate::lab::launch::RankRunner;
use crate::lab::model::{Mismatch, Model, Problem, RunResult};
use crate::{Coefficients, Device, Iteration, Options, Route, Settings};

/// Under `fsdp4`, each rank has 4 rows of each matrix, and owns one of the four.
fn problem() -> Problem {
    let model = Model::of(&["a", "b", "c", "d"].map(|name| (name, &[16, 24][..])));
    Problem::random(model, &Options::default(), 2, 0)
}

fn run(problem: &Problem, seed: u64, plant: impl Fn(usize, &mut Plan) + Sync) -> Vec<RunResult> {
    let runner = RankRunner::local(&Device::cpu(), Duration::from_secs(60)).shuffled(seed);
    runner.run_faulty(problem, &"fsdp4".parse().unwrap(), &Settings::default(), plant).unwrap()
}

fn mismatch_of(ranks: &[RunResult]) -> Option<Mismatch> {
    let (problem, layout) = (problem(), "fsdp4".parse().unwrap());
    reference::run(&problem, true).unwrap().first_mismatch(ranks, &problem.model, &layout).unwrap()
}

#[track_caller]
fn assert_at(mismatch: Option<Mismatch>, tensor: &str, buffer: &str, rank: usize, at: [usize; 2]) {
    let found = mismatch.expect("the fault is caught");
    let place = (&*found.tensor, &*found.buffer, found.rank, &*found.coordinate);
    assert_eq!(place, (tensor, buffer, rank, &at[..]), "{found}");
}

#[test]
fn a_dropped_wait() {
    // Rank 2 no longer waits for the gather before it puts its matrix together.
    let drop_wait = |rank, plan: &mut Plan| {
        let waiting =
            plan.ops.iter_mut().find(|op| op.queue() == Queue::Compute && !op.waits.is_empty());
        waiting.filter(|_| rank == 2).into_iter().for_each(|op| op.waits.clear());
    };
    assert!((0..3).all(|seed| mismatch_of(&run(&problem(), seed, |_, _| {})).is_none()));
    let caught: Vec<_> =
        (0..8).filter_map(|seed| mismatch_of(&run(&problem(), seed, drop_wait))).collect();
    // In some orders it also overwrites what it has yet to send, which spoils the others' matrices.
    assert_at(caught.into_iter().find(|found| found.tensor == "c"), "c", "weight", 0, [0, 0]);
}

#[test]
fn a_shifted_shard() {
    // Rank 1 puts the last shard that it gathers one row too high.
    let shift = |rank, plan: &mut Plan| {
        let copy = plan.ops.iter_mut().find_map(|op| {
            if let Work::Copy(moves) = &mut op.work { moves.last_mut() } else { None }
        });
        copy.filter(|_| rank == 1)
            .into_iter()
            .for_each(|item| item.target.start -= item.target.stride);
    };
    assert_at(mismatch_of(&run(&problem(), 0, shift)), "b", "weight", 0, [0, 0]);

    // Rank 3 applies its shard of U one row too low.
    let shift = |rank, plan: &mut Plan| {
        if let (3, Some(Work::Update(items))) = (rank, plan.ops.last_mut().map(|op| &mut op.work)) {
            items[0].span.elements.start += 24;
        }
    };
    assert_at(mismatch_of(&run(&problem(), 0, shift)), "a", "weight", 3, [12, 0]);
}

#[test]
fn an_iteration_on_each_shard_alone() {
    let mut per_shard = problem();
    per_shard.model.tensors[1].route = Route::FusedMatrix(vec![4; 4]);
    assert_at(mismatch_of(&run(&per_shard, 0, |_, _| {})), "b", "weight", 0, [0, 0]);
}

#[test]
fn one_flipped_bit() {
    let mut ranks = run(&problem(), 0, |_, _| {});
    ranks[2].tensors.get_mut("d").unwrap().buffers.get_mut("momentum").unwrap().bytes
        [4 * (24 + 7)] ^= 1;
    assert!(mismatch_of(&ranks).unwrap().detail.starts_with("1 value(s) differ, first at [9, 7]"));
    assert_at(mismatch_of(&ranks), "d", "momentum", 2, [9, 7]);
}

#[test]
fn a_wrong_coefficient_or_restart_in_the_engine() {
    // The engine is given these numbers, and the oracle only the name of the default table.
    let engine_with = |rows: &[[f64; 3]], restart: usize| {
        let mut faulty = problem();
        for step in &mut faulty.steps {
            let iteration = &mut step.options[0].iteration;
            iteration.coefficients = Coefficients::Custom(rows.into());
            iteration.restarts = Some(vec![restart]);
        }
        mismatch_of(&run(&faulty, 0, |_, _| {}))
    };
    let mut rows = Iteration::default().rows();
    assert_eq!(engine_with(&rows, 2), None);
    assert_eq!(engine_with(&rows, 3).expect("the restart is caught").buffer, "weight");
    rows[2][1] += 1e-3;
    assert_eq!(engine_with(&rows, 2).expect("the coefficient is caught").buffer, "weight");
}

/// A sweep uses one table, so this holds the engine's others to the oracle's copies.
#[test]
fn every_table_and_default_restart_equals_the_oracles() {
    for table in ["classic", "quintic", "polar-express", "3,-4,2;2,-1.5,0.5"] {
        let coefficients = table.parse().unwrap();
        let engine = Iteration { coefficients, steps: 12, ..Iteration::default() };
        let restarts = engine.segments().iter().skip(1).map(|steps| steps.start).collect();
        let oracle = reference::iteration(&engine);
        assert_eq!((engine.rows(), restarts), (oracle.coefficients, oracle.restarts), "{table}");
    }
}
