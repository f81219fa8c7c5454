//! The model and the options that a checkpoint's manifest describes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::description::{Entry, Model};
use crate::inspect::{Manifest, SavedTensor, TensorFile, dtype_of, matches};
use crate::{DType, Error, Options, Result, Routing, TensorCore};

pub struct SavedModel {
    pub folder: PathBuf,
    pub model: Model,
    /// For each group.
    pub options: Vec<Options>,
    /// The largest step count of any tensor.
    pub steps: usize,
    /// The file of tensors that no step touches.
    pub extra: Option<PathBuf>,
    /// Whether any step was taken with `--inexact` kernels.
    pub inexact: bool,
    pub tensor_core: Option<TensorCore>,
}

impl SavedModel {
    pub fn open(folder: &Path) -> Result<Self> {
        let (manifest, _) = Manifest::read(folder)?;
        let entry = |saved: &SavedTensor| {
            let mut entry = Entry::new(&saved.name, &saved.shape);
            (entry.route, entry.reason) = (saved.route.parse()?, "it was saved so");
            Ok(Entry { dtype: saved.weight, group: saved.options, ..entry })
        };
        manifest.extra.iter().try_for_each(|file| file.verify(folder))?;
        Ok(Self {
            folder: folder.into(),
            model: Model { tensors: manifest.tensors.iter().map(entry).collect::<Result<_>>()? },
            options: manifest.options.clone(),
            steps: manifest.tensors.iter().map(|saved| saved.steps as usize).max().unwrap_or(0),
            extra: manifest.extra.as_ref().map(|file| folder.join(&file.name)),
            inexact: manifest.inexact,
            tensor_core: manifest.tensor_core,
        })
    }

    /// Applies route overrides. Loading then refuses any that differs from the saved route.
    pub fn override_routes(&mut self, routing: &Routing) {
        for entry in &mut self.model.tensors {
            if routing.overrides.iter().any(|(pattern, _)| matches(pattern, &entry.name)) {
                entry.route = routing.route(&entry.name, &entry.shape).0;
            }
        }
    }

    /// Fails unless the file's f32 and bf16 tensors have the saved names and shapes.
    pub fn check_weights_file(&self, path: &Path) -> Result<()> {
        let file = TensorFile::open(path)?;
        let mut floats = file.tensors();
        floats.retain(|(_, info)| matches!(dtype_of(info.dtype), Some(DType::F32 | DType::Bf16)));
        let tensors = floats.iter().map(|(name, info)| Entry::new(name, &info.shape)).collect();
        self.check_is_of(&Model { tensors }, &path.display().to_string())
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
