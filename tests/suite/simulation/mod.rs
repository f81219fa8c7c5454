//! The real optimizer, on the CPU backend, in a simulated world that loses and stalls ranks, refuses
//! memory, and fails the disk. All of a run follows from its seed. `docs/architecture.md` has the rules.
//!
//! `ORTHOSTEP_SIMULATION_RUNS` is the number of runs, and `ORTHOSTEP_SIMULATION_SEED` the first seed.
//! Given alone, that replays one run.

mod checkpoint;
mod clock;
mod disk;
mod expected;
mod network;
mod random;
mod run;
mod scenario;
mod trainer;
mod world;

use std::collections::BTreeMap;

use run::{Report, simulate};
use scenario::{Kind, Phase};
use world::Plant;

/// Enough for each kind of fault to strike several times in each phase.
const RUNS: u64 = 300;

fn variable(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not '{text}'")))
}

#[test]
fn every_run_equals_the_oracle_or_fails_on_every_rank_with_its_checkpoint_whole() {
    let first = variable("ORTHOSTEP_SIMULATION_SEED");
    let runs = variable("ORTHOSTEP_SIMULATION_RUNS").unwrap_or(first.map_or(RUNS, |_| 1));
    let (mut counts, mut total, mut failures) = (BTreeMap::new(), Report::default(), Vec::new());
    for phase in Phase::ALL {
        let failed = phase.sites().iter().map(|&(site, _)| Kind::Failed(site));
        counts.extend(failed.chain(Kind::ANYWHERE).map(|kind| ((kind, phase), 0)));
    }
    for run in 0..runs {
        match simulate(first.unwrap_or(0).wrapping_add(run), None) {
            Ok(Report { strikes, jobs, failed_jobs, recovered_calls, .. }) => {
                strikes.iter().for_each(|strike| *counts.get_mut(strike).unwrap() += 1);
                total.jobs += jobs;
                total.failed_jobs += failed_jobs;
                total.recovered_calls += recovered_calls;
            }
            Err(failure) => failures.push(failure),
        }
    }
    if let Some(failure) = failures.first() {
        let all = Vec::from_iter(failures.iter().filter_map(|it| it.lines().next())).join("\n");
        panic!("{all}\n\nSet ORTHOSTEP_SIMULATION_SEED to replay one. The first is\n{failure}");
    }

    let Report { jobs, failed_jobs, recovered_calls, .. } = total;
    println!("{runs} runs, {jobs} jobs, {failed_jobs} failed, {recovered_calls} calls recovered");
    for ((kind, phase), count) in counts {
        println!("{count:>6} {kind:?} in {phase:?}");
        assert!(count > 0 || runs < RUNS, "{kind:?} never struck in {phase:?}");
    }
}

/// A change to `scenario.rs` gives these seeds other runs. Find new ones by taking each mend out.
#[test]
fn seeds_that_once_failed() {
    for (seeds, fault) in [
        ([11, 38], "a rank with no memory for its records left the others waiting"),
        ([12, 326], "a call after a failed exchange took that exchange's late messages"),
        ([63, 283], "a refused offload switch changed the mode"),
        ([1549, 2127], "a power cut took a folder whose first save had not been synced"),
    ] {
        for seed in seeds {
            simulate(seed, None).unwrap_or_else(|failure| panic!("{fault}? {failure}"));
        }
    }
}

#[test]
fn a_seed_gives_the_same_calls_in_the_same_order() {
    for seed in 0..10 {
        let [first, again, other] = [seed, seed, seed + 1].map(|it| simulate(it, None).unwrap());
        assert!(first == again && first.trace != other.trace, "seed {seed}");
    }
}

#[test]
fn planted_faults_are_found_and_their_seeds_replay_them() {
    for (plant, words) in [
        (Plant::FlippedBit, "not the oracle's"),
        (Plant::DroppedMessage, "deadlock"),
        (Plant::IgnoredSync, "the checkpoint is not whole"),
        (Plant::Panic, "it panicked"),
    ] {
        let finds = |&seed: &u64| simulate(seed, Some(plant)).is_err_and(|it| it.contains(words));
        let seed = (0..RUNS).find(finds).unwrap_or_else(|| panic!("no run finds {plant:?}"));
        assert!(finds(&seed) && simulate(seed, None).is_ok(), "{plant:?} with seed {seed}");
    }
}
