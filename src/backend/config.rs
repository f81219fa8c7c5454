//! All that the user has said about kernels: their sources, their launches and any tuning table.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::sources::Sources;
use crate::error::require;
use crate::op::BatchShape;
use crate::product::{Choice, Tuning};
use crate::{Error, ProductKernel, Result, Settings, text};

pub(crate) const LAUNCH_FILE: &str = "launch.json";
const LAUNCH_FORMAT: &str = "orthostep-launch";

/// What `launch.json` says, in a folder of kernels.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LaunchFile {
    format: String,
    version: u64,
    #[serde(default)]
    pub choice: Choice,
    #[serde(default)]
    pub extra_shared_bytes: usize,
    #[serde(default)]
    pub scratch_bytes: usize,
}

impl Default for LaunchFile {
    fn default() -> Self {
        let (format, choice) = (LAUNCH_FORMAT.into(), Choice::default());
        Self { format, version: 1, choice, extra_shared_bytes: 0, scratch_bytes: 0 }
    }
}

impl LaunchFile {
    fn validate(&self) -> Result<()> {
        let Self { extra_shared_bytes: extra, scratch_bytes: scratch, .. } = *self;
        require("extra_shared_bytes", extra, extra < 227 << 10, "below 227 KiB")?;
        require("scratch_bytes", scratch, scratch <= 1 << 30, "at most 1 GiB")?;
        self.choice.validate()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct KernelConfig {
    pub sources: Arc<Sources>,
    pub launch_file: LaunchFile,
    tuning: Tuning,
}

impl KernelConfig {
    pub fn shipped(kernel: ProductKernel) -> Self {
        let launch_file = LaunchFile { choice: Choice::of(kernel), ..LaunchFile::default() };
        Self { sources: Sources::shipped(), launch_file, tuning: Tuning::default() }
    }

    pub fn load(settings: &Settings) -> Result<Self> {
        let mut kernels = Self::shipped(settings.product);
        if let Some(folder) = &settings.kernel_dir {
            kernels.sources = Sources::read(folder)?;
            let path = folder.join(LAUNCH_FILE);
            let given: LaunchFile = text::read_versioned(&path, LAUNCH_FORMAT)?;
            given.validate().map_err(|error| Error::file(&path, error))?;
            kernels.launch_file =
                LaunchFile { choice: kernels.launch_file.choice.or(given.choice), ..given };
        }
        if let Some(path) = &settings.tuning {
            kernels.tuning = Tuning::read(path)?;
        }
        Ok(kernels)
    }

    /// The setting comes first, then `launch.json`, and then the table.
    pub fn choice(&self, shape: BatchShape) -> Choice {
        self.launch_file.choice.or(self.tuning.find(shape).unwrap_or_default())
    }
}
