//! A checkpoint that the ranks write to a staging folder, and that takes the last one's place only when
//! the command's other outputs are ready.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::inspect::{PendingSave, lock};
use crate::lab::model::files;
use crate::{Error, Result};

pub(super) struct StagedSave<'a> {
    target: &'a Path,
    /// Where the ranks save.
    pub folder: PathBuf,
    pending: Mutex<Option<PendingSave>>,
}

impl<'a> StagedSave<'a> {
    /// Every rank must be told the same about whether the target exists.
    pub fn new(target: &'a Path, exists: bool) -> Self {
        Self {
            target,
            folder: PendingSave::staging_folder(target, exists),
            pending: Mutex::default(),
        }
    }

    /// On rank 0, before any rank saves. Until then a run that is interrupted has left nothing behind.
    pub fn begin(&self) -> Result<()> {
        *lock(&self.pending) = Some(PendingSave::begin(self.target)?);
        files::make_folder(&self.folder)
    }

    pub fn commit(&self) -> Result<()> {
        let pending = lock(&self.pending).take();
        pending.ok_or_else(|| Error::Plan("no save has begun".into()))?.commit_staged(&self.folder)
    }
}
