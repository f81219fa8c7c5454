//! A command's output files. They are staged while it runs and replaced as its last act, so one that
//! fails has changed nothing.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::input_files::InputFiles;
use super::output::check_printed;
use crate::Result;
use crate::inspect::cannot_write;
use crate::lab::model::files::{self, StagedFile};

/// Our own commands hold a folder only while they write a few small files.
const LOCK_LIMIT: Duration = Duration::from_secs(10);

/// Dropping it uncommitted removes all that it has put on the disk.
pub(super) struct Staging<'a> {
    inputs: &'a InputFiles,
    files: Vec<StagedFile>,
    /// The deepest first.
    new_folders: Vec<PathBuf>,
    lock: Option<File>,
}

impl<'a> Staging<'a> {
    pub fn new(inputs: &'a InputFiles) -> Self {
        Self { inputs, files: Vec::new(), new_folders: Vec::new(), lock: None }
    }

    /// For files in a folder, which is made if need be. Commands that share it take turns, where the
    /// file system has locks, so that none loses the records that another has just added.
    pub fn in_folder(inputs: &'a InputFiles, folder: &Path) -> Result<Self> {
        let mut staging = Self::new(inputs);
        staging
            .new_folders
            .extend(folder.ancestors().take_while(|it| !it.exists()).map(Path::to_path_buf));
        files::make_folder(folder)?;
        staging.lock = File::open(folder).ok();
        let started = Instant::now();
        while let Some(Err(TryLockError::WouldBlock)) = staging.lock.as_ref().map(File::try_lock) {
            if started.elapsed() > LOCK_LIMIT {
                return Err(cannot_write(folder, "another program keeps it locked"));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(staging)
    }

    pub fn add(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.inputs.protect(path)?;
        StagedFile::new(path, bytes).map(|file| self.files.push(file))
    }

    /// Returns the files' paths.
    pub fn commit(self) -> Result<Vec<PathBuf>> {
        self.commit_with(|| Ok(()))
    }

    /// `last` is one more change, which cannot be undone. If it fails, the files are as they were.
    pub fn commit_with(mut self, last: impl FnOnce() -> Result<()>) -> Result<Vec<PathBuf>> {
        check_printed()?;
        let paths = self.files.iter().map(|file| file.path.clone()).collect();
        files::commit(std::mem::take(&mut self.files), last).map(|()| paths)
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        self.files.clear();
        // Only an empty folder can be removed in this way.
        self.new_folders.iter().for_each(|folder| _ = fs::remove_dir(folder));
    }
}
