//! Where a command runs, and how its ranks are connected.

use clap::ValueEnum;
use strum::Display;

use crate::inspect::{Nvrtc, driver, require};
use crate::{Device, Error, Result, Settings, TensorCore};

/// Where a command runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Backend {
    /// The GPU if it can be used, and else the CPU.
    Auto,
    /// The kernels, on a GPU.
    Cuda,
    /// The same plans, on the CPU.
    Cpu,
    /// The reference, on whole tensors.
    Oracle,
}

/// How the ranks of a command are connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Display)]
#[strum(serialize_all = "kebab-case")]
pub enum TransportKind {
    /// Threads of one process, on the CPU or sharing one GPU.
    Local,
    /// A process a rank, each on a GPU, over NCCL.
    Nccl,
    /// A process a rank, over plain sockets through one rendezvous. Slow, but it needs no GPU.
    Tcp,
}

impl Backend {
    /// Resolves `Auto` without opening a GPU. If that gives the CPU, the text says why.
    pub fn resolve(self) -> Result<(Self, String)> {
        let usable = || driver::Gpu::check_usable(0).and_then(|()| Nvrtc::get());
        Ok(match self {
            Self::Auto => match usable() {
                Ok(_) => (Self::Cuda, String::new()),
                Err(error) => (Self::Cpu, format!(" ({error})")),
            },
            Self::Cuda => {
                driver::Gpu::check_usable(0).map_err(gpu_is_needed)?;
                Nvrtc::get().map(|_| (self, String::new()))?
            }
            Self::Cpu | Self::Oracle => (self, String::new()),
        })
    }

    /// Opens the device of a rank. A machine's ranks take its GPUs round-robin.
    pub fn open(self, local_rank: usize, tensor_core: Option<TensorCore>) -> Result<Device> {
        let device = match self {
            Self::Cuda => Device::cuda(local_rank % driver::gpu_count()?)?,
            _ => Device::cpu(),
        };
        tensor_core.into_iter().try_fold(device, Device::with_tensor_core)
    }

    /// Refuses edited kernels on a backend that would ignore them.
    pub fn check_kernels(self, settings: &Settings) -> Result<()> {
        let usable = self == Self::Cuda || settings.kernel_dir.is_none();
        require("backend", self, usable, "cuda for edited kernels")
    }

    /// Refuses the oracle, for commands that run plans.
    pub fn require_engine(self) -> Result<()> {
        require("backend", self, self != Self::Oracle, "auto, cuda or cpu")
    }
}

/// The library's advice is to use the CPU instead, which not every command can.
fn gpu_is_needed(error: Error) -> Error {
    let Error::Missing { component, .. } = &error else { return error };
    let remedy =
        "this needs a machine with an NVIDIA GPU; `orthostep doctor` shows what this one has";
    Error::missing(component, remedy)
}
