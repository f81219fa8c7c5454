//! Decides whether a command's ranks are threads, child processes, or another launcher's processes.

use std::time::Duration;

use super::backend::{Backend, TransportKind};
use super::process::RankProcess;
use super::rank_env::RankEnv;
use super::runner::RankRunner;
use super::spawn::spawn_ranks;
use crate::inspect::{driver, require};
use crate::transport::Nccl;
use crate::{Error, Result, TensorCore};

/// More ranks than this on one machine would swamp it, and are probably a typing error.
const MAX_PROCESSES: usize = 128;
const MAX_THREADS: usize = 1024;

pub struct RankConfig {
    pub backend: Backend,
    /// Why `auto` did not choose the GPU, if it did not.
    pub reason: String,
    /// Whose rounding every rank must follow, if that is not left to its device.
    pub tensor_core: Option<TensorCore>,
    pub transport: TransportKind,
    /// Set if a launcher started this process as one of its ranks.
    pub env: Option<RankEnv>,
    pub time_limit: Duration,
}

impl RankConfig {
    /// Fills in what the user left open, from the machine and the environment.
    pub fn resolve(
        backend: Backend,
        tensor_core: Option<TensorCore>,
        transport: Option<TransportKind>,
        seconds: Option<u32>,
    ) -> Result<Self> {
        let needs_gpu = backend == Backend::Auto && transport == Some(TransportKind::Nccl);
        let (backend, reason) = if needs_gpu { Backend::Cuda } else { backend }.resolve()?;
        let on_gpu = backend == Backend::Cuda;
        let threads = transport == Some(TransportKind::Local);
        let env = if threads { None } else { RankEnv::from_environment()? };
        // A launcher's only task, such as a shell under srun, is not one rank of many.
        let env = env.filter(|env| env.world_size > 1 || env.own_launcher);
        let transport = transport.unwrap_or(match env {
            None => TransportKind::Local,
            Some(_) if on_gpu => TransportKind::Nccl,
            Some(_) => TransportKind::Tcp,
        });
        if transport == TransportKind::Nccl {
            require("backend", backend, on_gpu, "cuda for the nccl transport")?;
            Nccl::library()?;
        }
        // On a GPU this is PyTorch's limit. A CPU can be busy with one matrix for many minutes.
        let seconds = seconds.unwrap_or(if on_gpu { 600 } else { 3600 });
        let time_limit = Duration::from_secs(seconds.into());
        Ok(Self { backend, reason, tensor_core, transport, env, time_limit })
    }

    /// Whether this process is rank 0, or has no rank yet.
    pub fn is_leader(&self) -> bool {
        self.env.as_ref().is_none_or(|env| env.rank == 0)
    }

    /// Refuses more ranks than this process may start itself.
    pub fn check_size(&self, world_size: usize) -> Result<()> {
        let Self { transport, env: None, .. } = *self else { return Ok(()) };
        let limit = if transport == TransportKind::Local { MAX_THREADS } else { MAX_PROCESSES };
        if world_size > limit {
            return Err(Error::Layout(format!(
                "{transport} runs at most {limit} ranks on one machine, not {world_size}; use torchrun or srun"
            )));
        }
        Ok(())
    }

    /// If ranks are to be processes that nobody has started, runs them and returns their exit status.
    pub fn spawn_if_needed(&self, world_size: usize) -> Result<Option<u8>> {
        let Self { transport, env: None, time_limit, .. } = *self else { return Ok(None) };
        self.check_size(world_size)?;
        let share_gpus = transport == TransportKind::Nccl && driver::gpu_count()? < world_size;
        let spawn = || spawn_ranks(world_size, share_gpus, time_limit);
        (transport != TransportKind::Local).then(spawn).transpose()
    }

    /// Opens this process's device, and joins the other processes if there are any.
    pub fn runner(&self) -> Result<RankRunner> {
        let local_rank = self.env.as_ref().map_or(0, |env| env.local_rank);
        let device = self.backend.open(local_rank, self.tensor_core)?;
        let join = |env| RankProcess::join(&device, self.time_limit, self.transport, env);
        let process = self.env.as_ref().map(join).transpose()?;
        Ok(RankRunner { process, ..RankRunner::local(&device, self.time_limit) })
    }
}
