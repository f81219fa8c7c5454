//! A thread for each rank, over the local transport.

use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::wholes::Wholes;
use super::worker::{BeforeSave, RankWorker, device_of_rank};
use crate::lab::model::{Problem, RunResult};
use crate::transport::{Local, Transport};
use crate::{Device, Error, Layout, Optimizer, Result, Settings};

/// For each rank, a transport to its pipeline stage and one to all ranks.
pub fn local_transports(layout: &Layout, time_limit: Duration) -> Vec<[Arc<dyn Transport>; 2]> {
    let group = |size| Local::group(size, time_limit);
    let stages = (0..layout.stages()).flat_map(|_| group(layout.stage_size()));
    let pairs = stages.zip(group(layout.world_size()));
    pairs.map(|(stage, all)| [Arc::new(stage) as _, Arc::new(all) as _]).collect()
}

/// Runs `work` on each input, each in a thread of its own.
pub fn on_each_rank<T: Send, U: Send>(
    inputs: impl IntoIterator<Item = T>,
    work: impl Fn(usize, T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    in_threads(inputs, work, |_, _| {}).into_iter().collect()
}

/// `failed` is called as soon as a rank fails, or its thread cannot start.
fn in_threads<T: Send, U: Send>(
    inputs: impl IntoIterator<Item = T>,
    work: impl Fn(usize, T) -> Result<U> + Sync,
    failed: impl Fn(usize, &Error) + Sync,
) -> Vec<Result<U>> {
    let (work, failed) = (&work, &failed);
    thread::scope(|scope| {
        let start = |(rank, input)| {
            let run = move || work(rank, input).inspect_err(|error| failed(rank, error));
            thread::Builder::new()
                .spawn_scoped(scope, run)
                .map_err(|error| Error::driver("starting a rank's thread", error))
                .inspect_err(|error| failed(rank, error))
        };
        let threads: Vec<_> = inputs.into_iter().enumerate().map(start).collect();
        let joined = threads.into_iter().map(|thread| thread.map(|thread| thread.join()));
        joined.map(|result| result?.unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}

/// `built` sees each rank's optimizer before its first step.
pub(super) fn run_as_threads(
    device: &Device,
    time_limit: Duration,
    problem: &Problem,
    layout: &Layout,
    settings: &Settings,
    built: &(dyn Fn(usize, &mut Optimizer) + Sync),
    before_save: BeforeSave,
) -> Result<Vec<RunResult>> {
    let transports = local_transports(layout, time_limit);
    let wholes = Wholes::new(problem, layout.stage_size());
    let run = |rank: usize, [stage, all]: &[Arc<dyn Transport>; 2]| {
        let connect = |members: Range<usize>| {
            Ok(if members.len() == layout.stage_size() { stage } else { all }.clone())
        };
        let device = device_of_rank(device, rank)?;
        let mut worker = RankWorker::new(&wholes, layout, settings, rank, device, &connect)?;
        built(rank, &mut worker.optimizer);
        worker.run(before_save)
    };
    let abort = |rank: usize, error: &Error| {
        let reason = format!("rank {rank} failed: {error}");
        transports.iter().flatten().for_each(|transport| transport.abort(&reason));
    };
    let mut results = in_threads(&transports, run, abort);

    // Report the cause, not the transport errors that it gave the other ranks.
    let is_cause = |result: &Result<_>| !matches!(result, Ok(_) | Err(Error::Transport(_)));
    if let Some(cause) = results.iter().position(is_cause) {
        results.swap(0, cause);
    }
    results.into_iter().collect()
}
