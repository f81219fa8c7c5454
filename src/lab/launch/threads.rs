//! A thread for each rank, over the local transport.

use std::ops::Range;
use std::sync::Arc;
use std::thread;

use super::{World, device_of_rank};
use crate::lab::rank::Rank;
use crate::lab::{Ending, Problem};
use crate::transport::{Local, Transport};
use crate::{Error, Layout, Optimizer, Result, Settings};

/// `built` sees each rank's optimizer before its first step.
pub(super) fn run(
    world: &World,
    problem: &Problem,
    layout: &Layout,
    settings: &Settings,
    built: &(dyn Fn(usize, &mut Optimizer) + Sync),
) -> Result<Vec<Ending>> {
    let group = |size| {
        Local::group(size, world.time_limit)
            .into_iter()
            .map(|local| Arc::new(local) as Arc<dyn Transport>)
    };
    let in_stage = (0..layout.stages()).flat_map(|_| group(layout.stage_size()));
    let transports: Vec<_> = in_stage.zip(group(layout.world_size())).collect();
    let abort = |rank: usize, error: &Error| {
        let reason = format!("rank {rank} failed: {error}");
        transports.iter().for_each(|(stage, all)| {
            [stage, all].iter().for_each(|transport| transport.abort(&reason))
        });
    };

    let of_rank = |rank: usize| {
        let (stage, all) = &transports[rank];
        let connect = |members: Range<usize>| {
            Ok(if members.len() == layout.stage_size() { stage } else { all }.clone())
        };
        let mut own = Rank::new(
            problem,
            layout,
            settings,
            rank,
            device_of_rank(&world.device, rank)?,
            &connect,
        )?;
        built(rank, &mut own.optimizer);
        own.run()
    };
    let mut results: Vec<Result<Ending>> = thread::scope(|scope| {
        let start = |rank| {
            let thread = thread::Builder::new()
                .spawn_scoped(scope, move || of_rank(rank).inspect_err(|error| abort(rank, error)));
            thread
                .map_err(|error| Error::driver("starting a rank's thread", error))
                .inspect_err(|error| abort(rank, error))
        };
        let threads: Vec<_> = (0..layout.world_size()).map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });

    // The rank that failed first knows more than those that heard of it.
    if let Some(cause) = results.iter().position(|result| {
        result.as_ref().is_err_and(|error| !matches!(error, Error::Transport(_)))
    }) {
        results.swap(0, cause);
    }
    results.into_iter().collect()
}
