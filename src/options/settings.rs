//! How a step is run. Nothing here but edited kernels changes the bits of a step that is taken.

use std::path::PathBuf;

use super::named;
use crate::Result;
use crate::error::require;

named! {
    /// The kernel that multiplies matrices on a GPU.
    "product", enum ProductKernel {
        /// Chosen by the default heuristic, from the card and the batch's shape.
        Auto = "auto",
        /// The plain `mma.sync` kernel, which the others are checked against.
        Simple = "simple",
        /// The Hopper kernel for matrices whose short side is at most 128. Others go by the
        /// default heuristic.
        Resident = "resident",
        /// The Hopper kernel with tiles of 64 by 64.
        Tile64x64 = "64x64",
        /// The Hopper kernel with tiles of 64 by 128.
        Tile64x128 = "64x128",
        /// The Hopper kernel with tiles of 128 by 128.
        Tile128x128 = "128x128",
        /// The Hopper kernel with tiles of 128 by 192.
        Tile128x192 = "128x192",
        /// The Hopper kernel with tiles of 128 by 256.
        Tile128x256 = "128x256",
        /// The tuned `mma.sync` kernels, which are the default on every card but Hopper.
        Mma = "mma",
        /// The `mma.sync` kernel for matrices whose short side is at most 64. Others go by the
        /// default heuristic.
        Thin = "thin",
    }
}

named! {
    /// Which ranks iterate a matrix.
    "mode", enum Mode {
        /// One owner, so replicas share the work.
        Pipeline = "pipeline",
        /// One owner in each replica, so nothing travels between replicas.
        PerReplica = "per-replica",
        /// Every rank gathers and iterates every matrix. This is the baseline.
        AllGather = "all-gather",
    }
}

named! {
    /// What is kept in pinned host memory, and streamed through the device at each step.
    "offload", enum Offload {
        /// Nothing.
        None = "none",
        /// Muon's momentum and AdamW's moments.
        State = "state",
        /// Those, and the master weights.
        All = "all",
    }
}

/// Two staging buffers, each with room for one kernel block of all of a tensor's state.
pub(crate) const MIN_STAGING_BYTES: usize = 128 << 10;

/// The settings of a whole optimizer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// Scratch memory on each rank. It is exceeded only where a single matrix needs more, or where
    /// `chunk_size` is given and its chunks do.
    pub workspace_bytes: usize,
    /// Whether to skip a step whose gradients hold a NaN, an infinity or a huge value.
    pub guard: bool,
    /// The kernel that multiplies matrices on a GPU.
    pub product: ProductKernel,
    /// Which ranks iterate a matrix.
    pub mode: Mode,
    /// Matrices in one exchange. `None` takes as many as the workspace holds.
    pub chunk_size: Option<usize>,
    /// Chunks gathered ahead of the one being iterated. `None` is 1, or 0 if the workspace is
    /// too small for that.
    pub warmup_step: Option<usize>,
    /// What is kept on the host.
    pub offload: Offload,
    /// The device memory that offloaded state passes through, at least 128 KiB. `None` is a
    /// sixteenth of that state, and at most 256 MiB.
    pub staging_bytes: Option<usize>,
    /// A table from `orthostep tune`. Shapes that are not in it go by the default heuristic.
    pub tuning: Option<PathBuf>,
    /// A folder from `orthostep kernels export`, whose kernels run in place of the shipped ones.
    /// Unless they are `inexact`, they are first tried on a few small tensors. If they change a bit there,
    /// standard error says so, and they count as `inexact`. `orthostep kernels check` is more thorough.
    ///
    /// They are trusted as a shared library is: nothing can stop them from reading or writing any of
    /// the GPU's memory, or pinned host memory. Give only a folder that you would link against.
    pub kernel_dir: Option<PathBuf>,
    /// Says that those kernels round otherwise on purpose. It marks checkpoints for good.
    pub inexact: bool,
    /// Whether a step notices weights that were written since the last one, by whatever means. An
    /// element that is no longer its master copy rounded then takes that copy's place. A step reads
    /// two more bytes for each such element. If this is off, call
    /// [`Optimizer::refresh_masters`](crate::Optimizer::refresh_masters) after writing.
    pub follow_weights: bool,
    /// Whether a product kernel may do the passes over memory around it, and small batches may share
    /// launches. If this is off, each pass of each batch has a launch of its own, in the order of the
    /// formulas, which helps to find a first difference.
    pub fused: bool,
    /// Whether the builder was given a function to call in place of the iteration.
    pub(crate) calls_function: bool,
    /// Whether it was told to leave each step's verdict, counts and rates to the device.
    pub(crate) capturable: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            workspace_bytes: 1 << 30,
            guard: true,
            product: ProductKernel::Auto,
            mode: Mode::Pipeline,
            chunk_size: None,
            warmup_step: None,
            offload: Offload::None,
            staging_bytes: None,
            tuning: None,
            kernel_dir: None,
            inexact: false,
            follow_weights: false,
            fused: true,
            calls_function: false,
            capturable: false,
        }
    }
}

impl Settings {
    pub(crate) fn validate(&self) -> Result<()> {
        require("chunk size", 0, self.chunk_size != Some(0), "at least 1")?;
        let staging = self.staging_bytes.unwrap_or(MIN_STAGING_BYTES);
        require("staging bytes", staging, staging >= MIN_STAGING_BYTES, "at least 128 KiB")
    }

    /// The part of the workspace that plans may use. The rest is left for launch tables.
    pub(crate) fn scratch_bytes(&self) -> usize {
        self.workspace_bytes - self.workspace_bytes / 64
    }
}
