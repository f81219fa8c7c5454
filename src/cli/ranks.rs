//! Gets a command its ranks: as threads, as processes that it starts, or as one of a launcher's.

use std::time::Duration;

use clap::Args;

use super::BAD_INPUT;
use super::backend::Backend;
use super::flags::parse;
use super::output::{count, note};
use crate::lab::World;
use crate::lab::world::{Seat, TransportKind, launch};
use crate::transport::Nccl;
use crate::{Error, Result};

/// More than this on one machine is a slip, and would swamp it.
const MAX_PROCESSES: usize = 128;
const MAX_THREADS: usize = 1024;

#[derive(Args)]
#[command(next_help_heading = "Ranks")]
pub(super) struct RankFlags {
    /// auto, cuda or cpu; for step also oracle
    #[arg(long, default_value = "auto", value_parser = parse::<Backend>)]
    pub backend: Backend,
    /// local (threads), nccl (a process a rank) or tcp (the same, with no GPU) [default: local; under torchrun or srun, nccl or tcp]
    #[arg(long, value_parser = parse::<TransportKind>)]
    transport: Option<TransportKind>,
    /// Seconds that a rank waits for another before all fail [default: 120 on GPUs, 3600 on CPUs]
    #[arg(long, value_name = "SECONDS",  value_parser = clap::value_parser!(u32).range(1..))]
    time_limit: Option<u32>,
}

/// The flags, settled.
pub(super) struct Ranks {
    pub backend: Backend,
    reason: String,
    pub transport: TransportKind,
    pub seat: Option<Seat>,
    time_limit: Duration,
}

impl RankFlags {
    pub fn resolve(&self) -> Result<Ranks> {
        let nccl = self.transport == Some(TransportKind::Nccl);
        let (backend, reason) =
            if nccl && self.backend == Backend::Auto { Backend::Cuda } else { self.backend }
                .resolve()?;
        // A lone task of a launcher, such as a shell under srun, is not one rank of many.
        let seat = if self.transport == Some(TransportKind::Local) {
            None
        } else {
            Seat::from_environment()?
        };
        let seat = seat.filter(|seat| seat.world_size > 1 || seat.hosted);
        let transport = self.transport.unwrap_or(match (&seat, backend) {
            (None, _) => TransportKind::Local,
            (Some(_), Backend::Cuda) => TransportKind::Nccl,
            (Some(_), _) => TransportKind::Tcp,
        });
        if transport == TransportKind::Nccl {
            crate::options::require(
                "backend",
                backend,
                backend == Backend::Cuda,
                "cuda for the nccl transport",
            )?;
            Nccl::library()?;
        }
        // A CPU can be busy with one matrix for many minutes.
        let seconds = self.time_limit.unwrap_or(if backend == Backend::Cuda { 120 } else { 3600 });
        Ok(Ranks {
            backend,
            reason,
            transport,
            seat,
            time_limit: Duration::from_secs(seconds.into()),
        })
    }
}

impl Ranks {
    /// Runs `work` in a world of this many ranks, or starts the processes that will.
    pub fn run(
        &self,
        world_size: usize,
        work: impl FnOnce(&World) -> Result<u8>,
        order_seed: Option<u64>,
    ) -> Result<u8> {
        let shuffled = |world: World| order_seed.into_iter().fold(world, World::shuffled);
        let Some(seat) = &self.seat else {
            let limit =
                if self.transport == TransportKind::Local { MAX_THREADS } else { MAX_PROCESSES };
            if world_size > limit {
                let reason = format!(
                    "{} runs at most {limit} ranks on one machine, not {world_size}; use torchrun or srun",
                    self.transport
                );
                return Err(Error::Layout(reason));
            }
            if self.transport != TransportKind::Local {
                return launch(world_size, self.time_limit);
            }
            let device = self.backend.open(0)?;
            self.backend.announce(&device, &self.reason)?;
            if world_size > 1 {
                note(format!(
                    "transport: local, with up to {world_size} ranks simulated as threads"
                ));
            }
            return work(&shuffled(World::local(&device, self.time_limit)));
        };

        let joined = || {
            let world = shuffled(World::join(
                &self.backend.open(seat.local_rank)?,
                self.time_limit,
                self.transport,
                seat,
            )?);
            // All end together, and with rank 0's status, since it alone sees the results.
            let share = |status| world.broadcast(status);
            let result = self.announce(&world).and_then(|()| work(&world)).and_then(share);
            // Said before the world is dropped, which may wait for the others.
            Ok(result.unwrap_or_else(|error| {
                world.process().inspect(|process| process.fail(&error));
                report(seat, &error)
            }))
        };
        Ok(joined().unwrap_or_else(|error| report(seat, &error)))
    }

    fn announce(&self, world: &World) -> Result<()> {
        let Some(process) = world.process().filter(|_| world.leads()) else { return Ok(()) };
        self.backend.announce(&world.device, &self.reason)?;
        let sharing = match process.gpus {
            0 => String::new(),
            gpus if gpus >= process.world_size => ", each on a GPU of its own".into(),
            gpus => format!(
                " sharing {}, which shows correctness and nothing of speed",
                count(gpus, "GPU")
            ),
        };
        note(format!(
            "transport: {}, with {} processes{sharing}",
            self.transport, process.world_size
        ));
        Ok(())
    }
}

fn report(seat: &Seat, error: &Error) -> u8 {
    note(format!("error on rank {}: {error}", seat.rank));
    BAD_INPUT
}
