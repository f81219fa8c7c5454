//! What the checkpoint folder may hold, and the check of what it does.

use std::path::PathBuf;
use std::sync::Mutex;

use orthostep::{Device, Group, Optimizer, Parameter};
use tempfile::TempDir;

use super::expected::Expected;

pub struct Checkpoint {
    pub path: PathBuf,
    /// The steps of the last save that succeeded on any rank, or `None` before one has. Then those of
    /// the saves begun since, because one can fail after it has replaced the manifest.
    allowed: Mutex<Vec<Option<usize>>>,
    parent: TempDir,
}

impl Checkpoint {
    pub fn new() -> Self {
        // In memory where there is such a place, so that a sync takes no real time.
        let parent = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let path = parent.path().canonicalize().unwrap().join("run");
        Self { path, allowed: Mutex::new(vec![None]), parent }
    }

    pub fn save(&self, optimizer: &Optimizer, steps: usize) -> orthostep::Result<()> {
        self.allowed.lock().unwrap().push(Some(steps));
        optimizer.save(&self.path).inspect(|()| *self.allowed.lock().unwrap() = vec![Some(steps)])
    }

    /// Loads it on one rank with no faults, and compares it with the oracle. Returns its steps.
    pub fn audit(&self, expected: &Expected) -> Result<Option<usize>, String> {
        let found = self.path.exists().then(|| self.load(expected)).transpose()?;
        match &*self.allowed.lock().unwrap() {
            allowed if allowed.contains(&found) => Ok(found),
            allowed => Err(format!("it has {found:?} steps, not one of {allowed:?}")),
        }
    }

    fn load(&self, expected: &Expected) -> Result<usize, String> {
        let shards = expected.shards(&"single".parse().unwrap(), 0);
        let parameters = shards.iter().map(|it| Parameter::new(&it.entry.name, &it.weight));
        let group = Group::new(expected.problem.options()[0].clone(), parameters.collect());
        let mut optimizer = Optimizer::builder(&Device::cpu()).group(group).build().unwrap();
        optimizer.load(&self.path).map_err(|error| error.to_string())?;
        let steps = optimizer.state(&shards[0].entry.name).unwrap().steps as usize;
        expected.compare(&optimizer, &shards, steps).map(|()| steps)
    }

    /// What the manifest does not list. A save with no faults must leave nothing of the kind.
    pub fn leftovers(&self) -> Vec<String> {
        let manifest = std::fs::read_to_string(self.path.join("manifest.json")).unwrap();
        let entries = [self.parent.path(), &self.path].map(|folder| folder.read_dir().unwrap());
        let names = entries.into_iter().flatten().map(|entry| entry.unwrap().file_name());
        let names = names.map(|name| name.into_string().unwrap());
        let is_listed = |name: &String| manifest.contains(&format!("\"{name}\""));
        names
            .filter(|name| !["run", "manifest.json"].contains(&&**name) && !is_listed(name))
            .collect()
    }
}
