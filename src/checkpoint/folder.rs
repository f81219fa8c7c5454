//! Makes a save appear whole or not at all.
//!
//! Each save has a number, which is in the names of its files, so it overwrites none of the last one's.
//! Renaming the manifest into place is the one step that replaces a checkpoint. A folder that is new is
//! built under another name, and renamed too.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::manifest::{self, Manifest};
use super::names::{Save, save_number};
use crate::{Error, Result};

/// A save under way, on the rank that leads it. Dropping it unfinished removes its files.
pub(crate) struct PendingSave {
    pub(super) save: Save,
    target: PathBuf,
    folder: PathBuf,
    /// Locked, where the file system can, so that two saves do not remove each other's files.
    handle: File,
    committed: bool,
}

impl PendingSave {
    pub fn begin(target: &Path) -> Result<Self> {
        let failed = |error| cannot_write(target, error);
        let save = Save { number: 0, is_first: target.symlink_metadata().is_err() };
        if !target.is_dir() && (!save.is_first || target.file_name().is_none()) {
            return Err(cannot_write(target, "it is not a folder"));
        }
        let (folder, manifest) = (save.folder(target), target.join(manifest::FILE));
        fs::create_dir_all(&folder).map_err(failed)?;
        let handle = File::open(&folder).map_err(failed)?;
        if let Err(TryLockError::WouldBlock) = handle.try_lock() {
            return Err(cannot_write(target, "another save to it is under way"));
        }

        let names_the_format =
            || fs::read_to_string(&manifest).is_ok_and(|it| it.contains(manifest::FORMAT));
        match Manifest::read(target) {
            // What killed saves left goes first, to make room.
            Ok((last, _)) => remove(&folder, |name, _| last.all_files().all(|it| it.name != name)),
            Err(_) if !manifest.exists() => remove(&folder, |_, _| true),
            Err(_) if !saved_files(&folder).is_empty() => {}
            Err(_) if manifest.is_file() && names_the_format() => {}
            Err(_) => {
                let reason = "it is not a checkpoint's, and would be lost; save elsewhere";
                return Err(Error::file(&manifest, reason));
            }
        }
        let number = saved_files(&folder).iter().map(|&(_, number)| number).max().unwrap_or(0) + 1;
        let save = Save { number, ..save };
        let pending = Self { save, target: target.into(), folder, handle, committed: false };
        File::create(pending.partial_manifest()).map_err(failed)?;
        Ok(pending)
    }

    fn partial_manifest(&self) -> PathBuf {
        self.folder.join(format!("save-{}.manifest.partial", self.save.number))
    }

    /// Every file must be on the disk by now.
    pub(super) fn commit(mut self, manifest: &Manifest) -> Result<()> {
        for file in manifest.all_files() {
            let unseen = |error| {
                cannot_write(&self.target, format!("all ranks must share the folder, but {error}"))
            };
            file.find(&self.folder).map_err(unseen)?;
        }
        let (partial, target) = (self.partial_manifest(), self.target.clone());
        let mut replace = || {
            let mut file = File::create(&partial)?;
            file.write_all(manifest.to_text()?.as_bytes())?;
            file.sync_all()?;
            sync_folder(&self.handle)?;
            fs::rename(&partial, self.folder.join(manifest::FILE))?;
            if self.save.is_first {
                sync_folder(&self.handle)?;
                fs::rename(&self.folder, &self.target)?;
            }
            self.committed = true;
            let parent = self.save.is_first.then(|| File::open(target.join(".."))).transpose()?;
            sync_folder(parent.as_ref().unwrap_or(&self.handle))
        };
        replace().map_err(|error| cannot_write(&target, error))?;
        remove(&target, |_, number| number != self.save.number);
        Ok(())
    }
}

impl Drop for PendingSave {
    fn drop(&mut self) {
        if !self.committed {
            remove(&self.folder, |_, number| number == self.save.number);
            if self.save.is_first {
                fs::remove_file(self.folder.join(manifest::FILE)).ok();
                fs::remove_dir(&self.folder).ok();
            }
        }
    }
}

pub(crate) fn cannot_write(path: &Path, reason: impl ToString) -> Error {
    Error::file(path, format!("cannot be written: {}", reason.to_string()))
}

/// Some network file systems have no such call, and need none.
fn sync_folder(handle: &File) -> std::io::Result<()> {
    use std::io::ErrorKind::{InvalidInput, Unsupported};
    handle.sync_all().or_else(|error| {
        if matches!(error.kind(), InvalidInput | Unsupported) { Ok(()) } else { Err(error) }
    })
}

/// Each with the number of its save.
fn saved_files(folder: &Path) -> Vec<(String, u64)> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    names.filter_map(|name| save_number(&name).map(|number| (name, number))).collect()
}

/// A file that stays only takes room, and the next save tries again.
fn remove(folder: &Path, unwanted: impl Fn(&str, u64) -> bool) {
    for (name, _) in saved_files(folder).iter().filter(|(name, number)| unwanted(name, *number)) {
        fs::remove_file(folder.join(name)).ok();
    }
}
