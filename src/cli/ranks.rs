//! The flags and messages of commands that run on several ranks.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use clap::Args;

use super::flags::TensorCoreFlag;
use super::output::{BAD_INPUT, announce, count, note};
use crate::lab::launch::{Backend, RankConfig, RankProcess, RankRunner, TransportKind};
use crate::{Error, Result};

const POLL_PERIOD: Duration = Duration::from_millis(20);
/// How long a rank has to end in good order, once the run has failed.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Args)]
#[command(next_help_heading = "Ranks")]
pub(super) struct RankFlags {
    /// auto, cuda or cpu; for step also oracle
    #[arg(long, default_value = "auto", hide_possible_values = true)]
    pub backend: Backend,
    #[command(flatten)]
    tensor_core: TensorCoreFlag,
    /// local (threads), nccl (a process a rank) or tcp (the same, with no GPU) [default: local; under torchrun or srun, nccl or tcp]
    #[arg(long, hide_possible_values = true)]
    transport: Option<TransportKind>,
    /// Seconds that a rank waits for another before all fail [default: 600 on GPUs, 3600 on CPUs]
    #[arg(long, value_name = "SECONDS",  value_parser = clap::value_parser!(u32).range(1..))]
    time_limit: Option<u32>,
}

impl RankFlags {
    pub fn resolve(&self) -> Result<RankConfig> {
        RankConfig::resolve(self.backend, self.tensor_core.given, self.transport, self.time_limit)
    }

    /// As [`Self::resolve`], but over NCCL unless a transport was named.
    pub fn resolve_for_nccl(&self) -> Result<RankConfig> {
        let transport = self.transport.or(Some(TransportKind::Nccl));
        RankConfig::resolve(self.backend, self.tensor_core.given, transport, self.time_limit)
    }
}

/// Runs `work` here, or starts the processes that will. Returns the exit status.
pub(super) fn run_on_ranks(
    config: &RankConfig,
    world_size: usize,
    work: impl FnOnce(&RankRunner) -> Result<u8>,
    order_seed: Option<u64>,
) -> Result<u8> {
    if let Some(status) = config.spawn_if_needed(world_size)? {
        return Ok(status);
    }
    let report = |error: Error| {
        let Some(env) = &config.env else { return Err(error) };
        note(format!("error on rank {}: {error}", env.rank));
        Ok(BAD_INPUT)
    };
    let runner = match config.runner() {
        Ok(runner) => order_seed.into_iter().fold(runner, RankRunner::shuffled),
        Err(error) => return report(error),
    };
    // All ranks exit together, with the status of rank 0, since only it sees the results.
    let status = thread::scope(|scope| {
        let (_working, finished) = mpsc::channel();
        if let Some(process) = &runner.process {
            let watch = || exit_on_failure(process, config.time_limit, finished);
            let watcher = thread::Builder::new().spawn_scoped(scope, watch);
            watcher.map_err(|error| Error::driver("starting a thread", error))?;
        }
        announce_ranks(config, &runner, world_size).and_then(|()| work(&runner))
    });
    // An error is printed before the runner is dropped, which may wait for the other ranks.
    status.and_then(|status| runner.broadcast(status)).or_else(|error| {
        runner.process.as_ref().inspect(|process| process.fail(&error));
        report(error)
    })
}

/// A rank hears of a failure only when it next needs another rank, and it may compute for minutes
/// before that. This ends its process, unless the work has `finished` within a moment of the failure.
fn exit_on_failure(process: &RankProcess, time_limit: Duration, finished: Receiver<()>) {
    let works_on = |time| finished.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
    while works_on(POLL_PERIOD) {
        if let Err(error) = process.check()
            && works_on(GRACE.min(time_limit / 8))
        {
            note(format!("error on rank {}: {error}", process.rank()));
            // The handlers of an ordinary exit would unload CUDA under the thread that is using it.
            signal_hook::low_level::exit(BAD_INPUT.into());
        }
    }
}

fn announce_ranks(config: &RankConfig, runner: &RankRunner, world_size: usize) -> Result<()> {
    if !runner.is_leader() {
        return Ok(());
    }
    announce(config.backend, &runner.device, &config.reason)?;
    if let Some(process) = &runner.process {
        let (transport, processes) = (config.transport, process.world_size);
        let sharing = match process.gpus {
            0 => String::new(),
            gpus if gpus >= processes => ", each on a GPU of its own".into(),
            gpus => format!(
                " sharing {}, which shows correctness and nothing of speed",
                count(gpus, "GPU")
            ),
        };
        note(format!("transport: {transport}, with {processes} processes{sharing}"));
    } else if world_size > 1 {
        note(format!("transport: local, with up to {world_size} ranks simulated as threads"));
    }
    Ok(())
}
