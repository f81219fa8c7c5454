//! The simulated disk. Its files are real, but a call can be made to fail, and it remembers what has not
//! been synced, for a power cut to take back.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use orthostep::{DiskCall, intercept_disk};

use super::random::Random;
use super::scenario::Site;
use super::world::{INJECTED, Plant, World};

#[derive(Default)]
pub struct Disk {
    /// Files that have been written since they were last synced.
    unsynced: BTreeSet<PathBuf>,
    /// Names that have appeared since their folder was last synced, oldest first.
    names: Vec<(PathBuf, Origin)>,
}

enum Origin {
    Created,
    Renamed { from: PathBuf, replaced: Option<Vec<u8>> },
}

/// Sends the calls of this thread, which is that rank's, through the world.
pub fn attach(world: Arc<World>, rank: usize) {
    intercept_disk(Box::new(move |call, path| {
        let site = match call {
            DiskCall::Create | DiskCall::Write => Site::Write,
            DiskCall::Sync => Site::Sync,
            DiskCall::RenameTo(_) => Site::Rename,
            DiskCall::Remove => Site::Remove,
            DiskCall::Read => Site::Read,
        };
        if !world.enter(rank, site) {
            return Err(io::Error::other(INJECTED));
        }
        if (site, world.plant) != (Site::Sync, Some(Plant::IgnoredSync)) {
            world.disk.lock().unwrap().note(call, path);
        }
        Ok(())
    }));
}

impl Disk {
    fn note(&mut self, call: DiskCall, path: &Path) {
        match call {
            DiskCall::Create => self.names.push((path.into(), Origin::Created)),
            DiskCall::Write => _ = self.unsynced.insert(path.into()),
            DiskCall::Sync => {
                let path = path.canonicalize().unwrap_or_default();
                self.unsynced.remove(&path);
                self.names.retain(|(name, _)| name.parent() != Some(&path));
            }
            DiskCall::RenameTo(to) => {
                let moved = |file: &PathBuf| match file.strip_prefix(path) {
                    Ok(rest) => to.iter().chain(rest).collect(),
                    Err(_) => file.clone(),
                };
                self.unsynced = self.unsynced.iter().map(moved).collect();
                let (from, replaced) = (path.into(), fs::read(to).ok());
                self.names.push((to.into(), Origin::Renamed { from, replaced }));
            }
            DiskCall::Remove | DiskCall::Read => {}
        }
    }

    /// Each change that was not synced may be lost, whatever becomes of later ones. Some of their
    /// files have been removed since, so undoing them can fail.
    pub fn cut_power(&mut self, random: &mut Random) {
        let Self { unsynced, names } = std::mem::take(self);
        for path in unsynced.iter().filter(|_| random.one_in(2)) {
            if let Ok(file) = File::options().write(true).open(path) {
                file.set_len(file.metadata().unwrap().len() / 2).unwrap();
            }
        }
        for (path, origin) in names.into_iter().rev().filter(|_| random.one_in(2)) {
            match origin {
                Origin::Created => _ = fs::remove_file(&path),
                Origin::Renamed { from, replaced } => {
                    if let (Ok(()), Some(bytes)) = (fs::rename(&path, from), replaced) {
                        fs::write(&path, bytes).unwrap();
                    }
                }
            }
        }
    }
}
