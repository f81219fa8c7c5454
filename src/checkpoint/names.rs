//! The names of a save's files.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// What every rank needs to know of a save that has begun.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Save {
    pub number: u64,
    pub is_first: bool,
}

impl Save {
    /// Where its files are written.
    pub fn folder(self, target: &Path) -> PathBuf {
        let Some(name) = target.file_name().filter(|_| self.is_first) else { return target.into() };
        let mut hidden = std::ffi::OsString::from(".");
        hidden.extend([name, ".orthostep-partial".as_ref()]);
        target.with_file_name(hidden)
    }

    pub fn file_of(self, rank: usize) -> String {
        format!("save-{}.rank-{rank:05}.safetensors", self.number)
    }

    pub fn extra_file(self) -> String {
        format!("save-{}.extra.safetensors", self.number)
    }
}

/// `None` for a file that no save writes. Those are never touched.
pub(super) fn save_number(file: &str) -> Option<u64> {
    let digits = |text: &str| text.parse::<u32>().ok().filter(|_| !text.starts_with('+'));
    let (number, rest) = file.strip_prefix("save-")?.split_once('.')?;
    let rank =
        rest.strip_prefix("rank-").and_then(|rest| digits(rest.strip_suffix(".safetensors")?));
    let known = rank.is_some() || ["extra.safetensors", "manifest.partial"].contains(&rest);
    digits(number).filter(|_| known).map(u64::from)
}
