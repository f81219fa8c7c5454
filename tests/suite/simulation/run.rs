//! Runs one seed's jobs, and judges how each ends.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Once};

use orthostep::{DType, Device, Group, Optimizer, Options, Parameter, Tensor};

use super::checkpoint::Checkpoint;
use super::disk::{self, Disk};
use super::expected::Expected;
use super::network::connect;
use super::random::Random;
use super::scenario::{Job, Kind, Phase, Scenario, Site};
use super::trainer::{Log, Trainer};
use super::world::{Plant, World};
use crate::support::{TIME_LIMIT, on_ranks};

/// What happened in a run that passed.
#[derive(Debug, Default, PartialEq)]
pub struct Report {
    pub strikes: Vec<(Kind, Phase)>,
    pub trace: Vec<(usize, Site, u64)>,
    pub jobs: usize,
    /// Those that ended with an error on every rank that was left.
    pub failed_jobs: usize,
    /// Calls that failed on every rank, and succeeded when they were tried again.
    pub recovered_calls: usize,
}

struct Run<'a> {
    expected: Expected<'a>,
    checkpoint: Checkpoint,
    disk: Arc<Mutex<Disk>>,
    plant: Option<Plant>,
}

pub fn simulate(seed: u64, plant: Option<Plant>) -> Result<Report, String> {
    probe_tensor_cores();
    let Scenario { problem, jobs } = Scenario::new(seed);
    let (expected, checkpoint) = (Expected::new(&problem), Checkpoint::new());
    let run = Run { expected, checkpoint, disk: Arc::default(), plant };
    let (mut report, mut saved) = (Report::default(), None);
    for (number, job) in jobs.iter().enumerate() {
        let audit = |()| {
            let found = run.checkpoint.audit(&run.expected);
            found.map_err(|reason| format!("the checkpoint is not whole: {reason}"))
        };
        saved = run.job(job, saved, &mut report).and_then(audit).map_err(|reason| {
            let (model, options) = (&problem.model, &problem.options()[0]);
            format!("seed {seed}, job {number}: {reason}\n{job:?}\n{options:?}\n{model:?}")
        })?;
    }
    match run.checkpoint.leftovers() {
        names if names.is_empty() => Ok(report),
        names => Err(format!("seed {seed}: the last save left {names:?}")),
    }
}

/// The first build on several ranks probes the device, once for the process. If a run did that, its
/// calls would depend on what ran before it.
fn probe_tensor_cores() {
    static PROBED: Once = Once::new();
    let build = |_, device: &Device, transport| {
        let weight = Tensor::zeros(device, DType::F32, &[1]).unwrap();
        let group = Group::new(Options::default(), vec![Parameter::new("bias", &weight)]);
        Optimizer::builder(device).group(group).transport(transport).build().unwrap();
    };
    PROBED.call_once(|| _ = on_ranks(2, &Device::cpu(), TIME_LIMIT, build));
}

impl Run<'_> {
    fn job(&self, job: &Job, saved: Option<usize>, report: &mut Report) -> Result<(), String> {
        let world = &Arc::new(World::new(job, &self.disk, self.plant));
        let logs = self.start_ranks(world, job, saved);
        let mut state = world.state();
        state.violation.take().map_or(Ok(()), Err)?;

        let left: Vec<&Log> =
            logs.iter().zip(&state.lost).filter(|it| !it.1).map(|it| it.0).collect();
        let ends_well = |log: &&Log| log.last().is_some_and(|&(_, succeeded)| succeeded);
        if state.severed && left.iter().any(ends_well) {
            return Err(format!("a rank has not noticed that it is cut off: {logs:?}"));
        }
        if !state.severed && logs.iter().any(|log| *log != logs[0]) {
            return Err(format!("a call failed on some ranks only: {logs:?}"));
        }
        if job.ends_with_power_cut {
            self.disk.lock().unwrap().cut_power(&mut Random(job.seed));
        }
        report.strikes.append(&mut state.strikes);
        report.trace.append(&mut state.trace);
        report.jobs += 1;
        report.failed_jobs += usize::from(!left.iter().any(ends_well));
        report.recovered_calls += logs[0].iter().filter(|it| it.0.retry > 0 && it.1).count();
        Ok(())
    }

    fn start_ranks(&self, world: &Arc<World>, job: &Job, saved: Option<usize>) -> Vec<Log> {
        let (size, ranks) = (job.layout.stage_size(), job.layout.world_size());
        let stage = |first| connect(world, first..first + size, job.link);
        let ends = (0..ranks).step_by(size).flat_map(stage).zip(connect(world, 0..ranks, job.link));
        let run_rank = |rank, transports| {
            let Self { expected, checkpoint, .. } = self;
            let shards = expected.shards(&job.layout, rank);
            let (optimizer, steps) = (None, 0);
            disk::attach(world.clone(), rank);
            Trainer {
                world,
                job,
                expected,
                checkpoint,
                rank,
                transports,
                shards,
                optimizer,
                steps,
                saved,
            }
            .run()
        };
        let in_turn = &|rank, transports| {
            world.clock.enter(rank);
            let log = catch_unwind(AssertUnwindSafe(|| run_rank(rank, transports)));
            let log = log.unwrap_or_else(|_| Err("it panicked".into()));
            let log = log.inspect_err(|reason| world.violate(rank, reason));
            world.clock.leave(rank);
            log.unwrap_or_default()
        };
        std::thread::scope(|scope| {
            let start = |(rank, (stage, all))| scope.spawn(move || in_turn(rank, [stage, all]));
            let threads: Vec<_> = ends.enumerate().map(start).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }
}
