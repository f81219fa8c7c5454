//! Chooses where a command runs, and says so.

use crate::backend::Arithmetic;
use crate::backend::cuda::nvrtc::Nvrtc;
use crate::device::driver;
use crate::options::{named, require};
use crate::{Device, Result, Settings};

named! {
    /// Where a command runs.
    "backend", enum Backend {
        /// The GPU if it can be used, and else the CPU.
        Auto = "auto",
        /// The kernels, on a GPU.
        Cuda = "cuda",
        /// The same plans, on the CPU.
        Cpu = "cpu",
        /// The reference, on whole tensors.
        Oracle = "oracle",
    }
}

impl Backend {
    /// Settles `Auto`, without opening a GPU. If it falls to the CPU, the text says why.
    pub(super) fn resolve(self) -> Result<(Self, String)> {
        let usable = || driver::Gpu::check_usable(0).and_then(|()| Nvrtc::get());
        Ok(match self {
            Self::Auto => usable().map_or_else(
                |error| (Self::Cpu, format!(" ({error})")),
                |_| (Self::Cuda, String::new()),
            ),
            Self::Cuda => usable().map(|_| (self, String::new()))?,
            Self::Cpu | Self::Oracle => (self, String::new()),
        })
    }

    /// For the rank with this number on its machine. Ranks take the GPUs in turn.
    pub(super) fn open(self, local_rank: usize) -> Result<Device> {
        if self == Self::Cuda {
            Device::cuda(local_rank % driver::gpu_count()?)
        } else {
            Ok(Device::cpu())
        }
    }

    /// Edited kernels are never passed over in silence.
    pub(super) fn check_kernels(self, settings: &Settings) -> Result<()> {
        let usable = self == Self::Cuda || settings.kernel_dir.is_none();
        require("backend", self, usable, "cuda for edited kernels")
    }

    pub(super) fn announce(self, device: &Device, reason: &str) -> Result<()> {
        let place = if self == Self::Cuda { device.to_string() } else { self.to_string() };
        super::note(format!("backend: {place}{reason}"));
        if self == Self::Cuda && !Arithmetic::matches_model(device)? {
            super::note(
                "this card's tensor cores do not round as Hopper's do, so its bits differ from the CPU's",
            );
        }
        Ok(())
    }
}
