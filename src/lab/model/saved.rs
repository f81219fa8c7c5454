//! Checkpoints as the command and the oracle see them: a model with its options, or whole tensors.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Array, Ending, Entry, Model, Problem, TensorState, World};
use crate::checkpoint::folder::Draft;
use crate::checkpoint::manifest::{Manifest, SavedTensor};
use crate::checkpoint::{self, Held, Ranks};
use crate::plan::TensorSpec;
use crate::transport::Team;
use crate::{Device, Error, Options, Result, Settings, Sharding, State};

/// What a checkpoint's manifest says.
pub struct Stored {
    pub folder: PathBuf,
    pub model: Model,
    /// For each group.
    pub options: Vec<Options>,
    /// The most that any tensor has taken.
    pub steps: usize,
    /// The file of tensors that no step touches.
    pub extra: Option<PathBuf>,
}

impl Stored {
    pub fn open(folder: &Path) -> Result<Self> {
        let (manifest, _) = Manifest::read(folder)?;
        let entry = |saved: &SavedTensor| {
            let (route, entry) = (saved.route.parse()?, Entry::new(&saved.name, &saved.shape));
            Ok(Entry {
                dtype: saved.weight,
                route,
                reason: "it was saved so",
                group: saved.options,
                ..entry
            })
        };
        let extra = manifest
            .extra
            .as_ref()
            .map(|file| file.verify(folder).map(|()| folder.join(&file.name)));
        Ok(Self {
            folder: folder.into(),
            model: Model { tensors: manifest.tensors.iter().map(entry).collect::<Result<_>>()? },
            options: manifest
                .options
                .iter()
                .map(|saved| saved.to_options())
                .collect::<Result<_>>()?,
            steps: manifest.tensors.iter().map(|saved| saved.steps as usize).max().unwrap_or(0),
            extra: extra.transpose()?,
        })
    }

    pub fn is_inexact(folder: &Path) -> Result<bool> {
        Manifest::read(folder).map(|(manifest, _)| manifest.inexact)
    }

    /// Fails now if a checkpoint could not be saved there later.
    pub fn check_writable(folder: &Path) -> Result<()> {
        Draft::begin(folder).map(drop)
    }

    /// Fails unless the model has the same names and shapes.
    pub fn check_is_of(&self, model: &Model, source: &str) -> Result<()> {
        let [saved, given] = [&self.model, model].map(|model| {
            model.tensors.iter().map(|entry| (&entry.name, &entry.shape)).collect::<HashMap<_, _>>()
        });
        let mut names = self.model.tensors.iter().chain(&model.tensors).map(|entry| &entry.name);
        let Some(name) = names.find(|name| saved.get(name) != given.get(name)) else {
            return Ok(());
        };
        let [saved, given] = [saved.get(name), given.get(name)]
            .map(|shape| shape.map_or("is absent".into(), |shape| format!("has shape {shape:?}")));
        let reason = format!(
            "it is a checkpoint of a different model: tensor {name} {saved} there, but {given} in {source}"
        );
        Err(Error::file(&self.folder, reason))
    }
}

/// The whole tensors that a resumed problem starts from.
pub(super) fn read_whole(problem: &Problem) -> Result<BTreeMap<String, TensorState>> {
    let [mut idle, _] = problem.split(0, Path::new(""));
    (idle.save, idle.model) = (None, problem.model.unsharded());
    let world = World::local(&Device::cpu(), Duration::MAX);
    Ok(world.run(&idle, &"single".parse()?, &Settings::default())?.remove(0).tensors)
}

/// Saves the whole tensors that a problem ended with, if it asks for that.
pub(super) fn write_whole(problem: &Problem, ending: &Ending) -> Result<()> {
    let Some((folder, extra)) = &problem.save else { return Ok(()) };
    let (device, mut tensors) = (Device::cpu(), Vec::new());
    let options = problem.steps.last().map_or(problem.options(), |step| &step.options);
    for Entry { name, shape, dtype, route, group, .. } in &problem.model.tensors {
        let (arrays, options) = (ending.get(name)?, &options[*group]);
        let spec =
            TensorSpec::new(name, shape, *dtype, route.clone(), Sharding::replicated(1)?, options);
        let upload = |array: &Array| array.upload(&device);
        let [variance, master] =
            [&arrays.variance, &arrays.master].map(|array| array.as_ref().map(upload).transpose());
        let state = State {
            momentum: upload(&arrays.momentum)?,
            variance: variance?,
            master: master?,
            steps: arrays.steps,
        };
        tensors.push((spec, options, upload(&arrays.weight)?, state));
    }
    let held: Vec<Held> = tensors
        .iter()
        .map(|(spec, options, weight, state)| Held { spec, options, weight, state })
        .collect();
    let team = Team::new(&device, None)?;
    let inexact = problem.resume.as_deref().map_or(Ok(false), Stored::is_inexact)?;
    checkpoint::save(folder, &held, extra.as_deref(), inexact, Ranks { own: &team, all: &team })
}
