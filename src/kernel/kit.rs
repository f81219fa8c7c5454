//! All that the user has said about kernels: their sources, their launches and any tuning table.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{BatchShape, Choice, Sources, Tuning};
use crate::options::require;
use crate::{Error, ProductKernel, Result, Settings, text};

pub(crate) const LAUNCH_FILE: &str = "launch.json";
const LAUNCH_FORMAT: &str = "orthostep-launch";

/// What `launch.json` says, in a folder of kernels.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Launching {
    format: String,
    version: u64,
    #[serde(default)]
    pub choice: Choice,
    #[serde(default)]
    pub extra_shared_bytes: usize,
    #[serde(default)]
    pub scratch_bytes: usize,
}

impl Default for Launching {
    fn default() -> Self {
        let (format, choice) = (LAUNCH_FORMAT.into(), Choice::default());
        Self { format, version: 1, choice, extra_shared_bytes: 0, scratch_bytes: 0 }
    }
}

impl Launching {
    fn validate(&self) -> Result<()> {
        let Self { extra_shared_bytes: extra, scratch_bytes: scratch, .. } = *self;
        require("extra_shared_bytes", extra, extra < 227 << 10, "below 227 KiB")?;
        require("scratch_bytes", scratch, scratch <= 1 << 30, "at most 1 GiB")?;
        self.choice.validate()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Kit {
    pub sources: Arc<Sources>,
    pub launching: Launching,
    tuning: Tuning,
}

impl Kit {
    pub fn shipped(kernel: ProductKernel) -> Self {
        let launching = Launching { choice: Choice::of(kernel), ..Launching::default() };
        Self { sources: Sources::shipped(), launching, tuning: Tuning::default() }
    }

    pub fn load(settings: &Settings) -> Result<Self> {
        let mut kit = Self::shipped(settings.product);
        if let Some(folder) = &settings.kernel_dir {
            kit.sources = Sources::read(folder)?;
            let path = folder.join(LAUNCH_FILE);
            let given: Launching = text::read_versioned(&path, LAUNCH_FORMAT)?;
            given.validate().map_err(|error| Error::file(&path, error))?;
            kit.launching = Launching { choice: kit.launching.choice.or(given.choice), ..given };
        }
        if let Some(path) = &settings.tuning {
            kit.tuning = Tuning::read(path)?;
        }
        Ok(kit)
    }

    /// The setting comes first, then `launch.json`, and then the table.
    pub fn choice(&self, shape: BatchShape) -> Choice {
        self.launching.choice.or(self.tuning.find(shape).unwrap_or_default())
    }
}
