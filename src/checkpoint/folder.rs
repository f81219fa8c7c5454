//! Makes a save appear whole or not at all.
//!
//! Each save has a number, which is in the names of its files, so it overwrites none of the last one's.
//! Renaming the manifest into place is the one step that replaces a checkpoint. A folder that is new is
//! built under another name, and renamed too.
//!
//! The command has other outputs, which must all be ready before any is replaced. So it saves to a staging
//! folder, and moves that checkpoint's files into a save of this kind at the very end.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::disk::{self, DiskCall};
use super::manifest::{self, Manifest};
use super::names::{Save, save_number};
use crate::{Error, Result};

const STAGING: &str = ".orthostep-staged";

/// A save under way, on the rank that leads it. Dropping it unfinished removes its files.
pub(crate) struct PendingSave {
    pub(super) save: Save,
    target: PathBuf,
    folder: PathBuf,
    /// Locked, where the file system can, so that two saves do not remove each other's files.
    handle: File,
    committed: bool,
    parents: NewFolders,
}

/// Folders that were made for a save, the deepest first. Those that end up empty are removed.
struct NewFolders(Vec<PathBuf>);

impl Drop for NewFolders {
    fn drop(&mut self) {
        self.0.iter().for_each(|folder| _ = fs::remove_dir(folder));
    }
}

impl PendingSave {
    pub fn begin(target: &Path) -> Result<Self> {
        let failed = |error| cannot_write(target, error);
        let save = Save { number: 0, is_first: target.symlink_metadata().is_err() };
        if !target.is_dir() && (!save.is_first || target.file_name().is_none()) {
            return Err(cannot_write(target, "it is not a folder"));
        }
        let (folder, manifest) = (save.folder(target), target.join(manifest::FILE));
        // A relative path's last ancestor is empty.
        let is_missing = |parent: &&Path| !parent.as_os_str().is_empty() && !parent.exists();
        let missing = folder.ancestors().skip(1).take_while(is_missing);
        let parents = NewFolders(missing.map(Path::to_path_buf).collect());
        fs::create_dir_all(&folder).map_err(failed)?;
        let handle = File::open(&folder).map_err(failed)?;
        if let Err(TryLockError::WouldBlock) = handle.try_lock() {
            return Err(cannot_write(target, "another save to it is under way"));
        }

        if !save.is_first {
            sync_last_save(target).map_err(failed)?;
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
        remove_staged(target);
        let number = saved_files(&folder).iter().map(|&(_, number)| number).max().unwrap_or(0) + 1;
        let save = Save { number, ..save };
        let pending =
            Self { save, target: target.into(), folder, handle, committed: false, parents };
        // A power cut that took a new parent away would take the checkpoint too.
        pending.parents.0.iter().try_for_each(|parent| sync_name(parent)).map_err(failed)?;
        disk::call(DiskCall::Create, &pending.partial_manifest(), File::create).map_err(failed)?;
        Ok(pending)
    }

    /// Where to stage a checkpoint for `target`, so that both are on one file system.
    pub fn staging_folder(target: &Path, target_exists: bool) -> PathBuf {
        let Some(name) = target.file_name().filter(|_| !target_exists) else {
            return target.join(STAGING);
        };
        target.with_file_name(OsString::from_iter([".".as_ref(), name, STAGING.as_ref()]))
    }

    /// Makes the checkpoint in a [staging folder](Self::staging_folder) this save.
    pub fn commit_staged(self, staging: &Path) -> Result<()> {
        let (mut manifest, _) = Manifest::read(staging)?;
        for file in manifest.files.iter_mut().chain(&mut manifest.extra) {
            let (staged, (_, rest)) =
                (staging.join(&file.name), file.name.split_once('.').unwrap_or_default());
            file.name = format!("save-{}.{rest}", self.save.number);
            disk::rename(&staged, &self.folder.join(&file.name))
                .map_err(|error| cannot_write(&self.target, error))?;
        }
        self.commit(&manifest)
    }

    /// Whether a save may replace or remove a file of this name in its folder.
    pub fn owns(name: &OsStr) -> bool {
        name == manifest::FILE || name == STAGING || name.to_str().and_then(save_number).is_some()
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
            let mut file = disk::call(DiskCall::Create, &partial, File::create)?;
            let text = manifest.to_text()?;
            disk::call(DiskCall::Write, &partial, |_| file.write_all(text.as_bytes()))?;
            disk::call(DiskCall::Sync, &partial, |_| file.sync_all())?;
            sync_folder(&self.folder)?;
            disk::rename(&partial, &self.folder.join(manifest::FILE))?;
            if self.save.is_first {
                sync_folder(&self.folder)?;
                disk::rename(&self.folder, &self.target)?;
            }
            self.committed = true;
            sync_folder(&if self.save.is_first { target.join("..") } else { target.clone() })
        };
        replace().map_err(|error| cannot_write(&target, error))?;
        remove(&target, |_, number| number != self.save.number);
        Ok(())
    }
}

impl Drop for PendingSave {
    fn drop(&mut self) {
        remove_staged(&self.target);
        if !self.committed {
            remove(&self.folder, |_, number| number == self.save.number);
            if self.save.is_first {
                disk::call(DiskCall::Remove, &self.folder.join(manifest::FILE), fs::remove_file)
                    .ok();
                disk::call(DiskCall::Remove, &self.folder, fs::remove_dir).ok();
            }
        }
        // Closing is not enough: a child that was forked meanwhile would keep the lock.
        self.handle.unlock().ok();
    }
}

pub(crate) fn cannot_write(path: &Path, reason: impl ToString) -> Error {
    Error::file(path, format!("cannot be written: {}", reason.to_string()))
}

/// Some network file systems have no such call, and need none.
fn sync_folder(folder: &Path) -> std::io::Result<()> {
    use std::io::ErrorKind::{InvalidInput, Unsupported};
    disk::call(DiskCall::Sync, folder, |folder| File::open(folder)?.sync_all()).or_else(|error| {
        if matches!(error.kind(), InvalidInput | Unsupported) { Ok(()) } else { Err(error) }
    })
}

/// The last save may have ended between a rename and its sync. A power cut could then bring back a
/// manifest whose files this save removes, or take away the whole folder.
fn sync_last_save(target: &Path) -> std::io::Result<()> {
    sync_folder(target).and_then(|()| sync_name(target))
}

/// Syncs a folder's entry in the folder above it.
fn sync_name(folder: &Path) -> std::io::Result<()> {
    use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
    match sync_folder(&folder.join("..")) {
        // The folder was given to us, in a place that is not ours.
        Err(error) if matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem) => Ok(()),
        result => result,
    }
}

/// In the order of their names, each with the number of its save.
fn saved_files(folder: &Path) -> Vec<(String, u64)> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok()).sorted();
    names.filter_map(|name| save_number(&name).map(|number| (name, number))).collect()
}

fn remove_staged(target: &Path) {
    for target_exists in [true, false] {
        fs::remove_dir_all(PendingSave::staging_folder(target, target_exists)).ok();
    }
}

/// A file that stays only takes room, and the next save tries again.
fn remove(folder: &Path, unwanted: impl Fn(&str, u64) -> bool) {
    for (name, _) in saved_files(folder).iter().filter(|(name, number)| unwanted(name, *number)) {
        disk::call(DiskCall::Remove, &folder.join(name), fs::remove_file).ok();
    }
}
