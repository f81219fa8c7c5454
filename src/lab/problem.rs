//! A whole run as whole tensors: weights, and each step's gradients and options.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::files::TensorFile;
use super::{Array, Entry, Model};
use crate::random::mix;
use crate::{DType, Error, Options, QkClip, Result, Routing};

/// Gives a tensor's weight for `None`, and its gradient, if it has one, for a step.
type Values = Arc<dyn Fn(Option<usize>, &Entry) -> Result<Option<Array>> + Send + Sync>;

#[derive(Clone)]
pub struct Problem {
    pub model: Model,
    /// At least one.
    pub steps: Vec<Step>,
    pub clip: Option<QkClip>,
    /// Values are made or read when they are wanted, so only one step's are held at a time.
    values: Values,
}

#[derive(Clone, Debug)]
pub struct Step {
    /// For each group.
    pub options: Vec<Options>,
    pub logits: Option<Vec<Vec<f32>>>,
}

impl Problem {
    /// Random weights and gradients that depend only on the seed, the step and the tensor's name.
    /// Gradients have their weight's type.
    pub fn random(model: Model, options: &Options, steps: usize, seed: u64) -> Self {
        let values = move |step: Option<usize>, entry: &Entry| {
            let seed = entry.name.bytes().fold(mix(seed), |hash, byte| mix(hash ^ u64::from(byte)));
            let (seed, deviation) =
                step.map_or((seed, 0.02), |step| (mix(seed ^ step as u64), 0.01));
            Ok(Some(Array::noise(entry.dtype, &entry.shape, seed, deviation)))
        };
        Self::new(model, options, steps, Arc::new(values))
    }

    /// One step for each gradient file. Tensors that have no gradient in any are not part of it.
    pub fn from_files(
        weights: &Path,
        gradients: &[PathBuf],
        options: &Options,
        routing: &Routing,
    ) -> Result<Self> {
        let weights = TensorFile::open(weights)?;
        let gradients =
            gradients.iter().map(|path| TensorFile::open(path)).collect::<Result<Vec<_>>>()?;
        for file in &gradients {
            for (name, gradient) in file.tensors() {
                let (path, shape) = (weights.path.display(), &gradient.shape);
                match weights.info(&name) {
                    None => {
                        return Err(Error::file(
                            &file.path,
                            format!("tensor {name} is not in {path}"),
                        ));
                    }
                    Some(weight) if weight.shape != *shape => {
                        let reason = format!(
                            "tensor {name} has shape {shape:?}, but {:?} in {path}",
                            weight.shape
                        );
                        return Err(Error::file(&file.path, reason));
                    }
                    Some(_) => file.float_type(&name, gradient)?,
                };
            }
        }

        let mut tensors = Vec::new();
        for (name, info) in weights.tensors() {
            if gradients.iter().any(|file| file.info(&name).is_some()) {
                let dtype = super::files::dtype_of(info.dtype)
                    .filter(|&dtype| dtype != DType::F16)
                    .ok_or_else(|| {
                        Error::file(
                            &weights.path,
                            format!(
                                "tensor {name} has a gradient, so it must be F32 or BF16, not {}",
                                info.dtype
                            ),
                        )
                    })?;
                tensors.push(Entry { dtype, ..Entry::new(name, &info.shape) });
            }
        }
        let steps = gradients.len();
        let values = move |step: Option<usize>, entry: &Entry| {
            step.map_or(&weights, |step| &gradients[step]).array(&entry.name)
        };
        Ok(Self::new(Model { tensors }.routed(routing)?, options, steps, Arc::new(values)))
    }

    fn new(model: Model, options: &Options, steps: usize, values: Values) -> Self {
        Self {
            model,
            steps: vec![Step { options: vec![options.clone()], logits: None }; steps],
            clip: None,
            values,
        }
    }

    /// Passes every gradient through `change`, with its step and its tensor.
    pub fn map_gradients(
        self,
        change: impl Fn(usize, &Entry, Array) -> Option<Array> + Send + Sync + 'static,
    ) -> Self {
        let original = self.values;
        let values = move |step: Option<usize>, entry: &Entry| {
            Ok(original(step, entry)?.and_then(|array| match step {
                Some(step) => change(step, entry, array),
                None => Some(array),
            }))
        };
        Self { values: Arc::new(values), ..self }
    }

    pub fn weight(&self, entry: &Entry) -> Result<Array> {
        (self.values)(None, entry)?.ok_or_else(|| Error::tensor(&entry.name, "it has no weight"))
    }

    pub fn gradient(&self, step: usize, entry: &Entry) -> Result<Option<Array>> {
        (self.values)(Some(step), entry)
    }

    /// Each group's options at the start.
    pub fn options(&self) -> &[Options] {
        self.steps.first().map_or(&[], |step| &step.options)
    }
}
