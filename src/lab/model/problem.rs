//! The inputs of a run, as whole tensors: the weights, and each step's gradients and options.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::array::Array;
use super::description::{Entry, Model};
use super::files::{TensorFile, dtype_of};
use super::forecast::Setup;
use super::saved::SavedModel;
use crate::inspect::mix;
use crate::{
    DType, Error, Layout, Offload, Options, QkClip, Result, Routing, Settings, TensorCore,
};

/// Gives a tensor's weight for `None`, and its gradient, if it has one, for a step.
type Values = Arc<dyn Fn(Option<usize>, &Entry) -> Result<Option<Array>> + Send + Sync>;

#[derive(Clone)]
pub struct Problem {
    pub model: Model,
    pub steps: Vec<Step>,
    pub clip: Option<QkClip>,
    /// The checkpoint that the weights and state start from.
    pub resume: Option<PathBuf>,
    /// Whether that checkpoint is marked as inexact.
    pub resumes_inexact: bool,
    /// Whose rounding that checkpoint says its run followed.
    pub saved_tensor_core: Option<TensorCore>,
    /// Where to save after the last step, with the bytes of any extra file.
    pub save: Option<(PathBuf, Option<Arc<[u8]>>)>,
    /// Each group's options, for a problem with no steps.
    idle_options: Vec<Options>,
    /// The step number that is passed to `values` for the first step.
    first_step: usize,
    /// Values are made or read when they are wanted, so only one step's are held at a time.
    values: Values,
}

#[derive(Clone, Debug)]
pub struct Step {
    /// For each group.
    pub options: Vec<Options>,
    /// For QK-clip: each layer's largest logit of each head.
    pub logits: Option<Vec<Vec<f32>>>,
    /// An offload mode to switch to before the step.
    pub offload: Option<Offload>,
}

impl Problem {
    /// Whether stochastic rounding is asked for, but no tensor has a bf16 buffer for it to round.
    pub fn has_idle_stochastic_rounding(&self) -> bool {
        let is_rounded = |entry: &Entry| {
            let options = &self.options()[entry.group];
            options.stochastic_rounding
                && [entry.dtype, options.momentum_type].contains(&DType::Bf16)
        };
        self.options().iter().any(|it| it.stochastic_rounding)
            && !self.model.tensors.iter().any(is_rounded)
    }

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

    /// One step for each gradient file. Tensors that have no gradient in any are left out, unless
    /// they are `kept` for later steps.
    pub fn from_files(
        weights: &Path,
        gradients: &[PathBuf],
        options: &Options,
        routing: &Routing,
        kept: bool,
    ) -> Result<Self> {
        let weights = TensorFile::open_model(weights)?;
        let shape_of = |name: &str| weights.header.info(name).map(|info| info.shape.as_slice());
        let gradients = open_gradients(gradients, &weights.path, shape_of)?;

        let mut tensors = Vec::new();
        for (name, info) in weights.tensors() {
            let stepped = gradients.iter().any(|file| file.header.info(&name).is_some());
            match dtype_of(info.dtype).filter(|&dtype| dtype != DType::F16) {
                Some(dtype) if stepped || kept => {
                    tensors.push(Entry { dtype, ..Entry::new(name, &info.shape) })
                }
                None if stepped => {
                    let found = info.dtype;
                    let reason = format!(
                        "tensor {name} has a gradient, so it must be F32 or BF16, not {found}"
                    );
                    return Err(Error::file(&weights.path, reason));
                }
                _ => {}
            }
        }
        let steps = gradients.len();
        let values = move |step: Option<usize>, entry: &Entry| {
            step.map_or(&weights, |step| &gradients[step]).array(&entry.name)
        };
        Ok(Self::new(Model { tensors }.routed(routing)?, options, steps, Arc::new(values)))
    }

    /// Resumes from a checkpoint, with one step for each gradient file.
    pub fn resumed(saved: &SavedModel, gradients: &[PathBuf]) -> Result<Self> {
        let entries = saved.model.tensors.iter();
        let shapes: HashMap<_, _> = entries.map(|entry| (&*entry.name, &*entry.shape)).collect();
        let gradients = open_gradients(gradients, &saved.folder, |name| shapes.get(name).copied())?;
        let steps = gradients.len();
        let values = move |step: Option<usize>, entry: &Entry| {
            step.map_or(Ok(None), |step| gradients[step].array(&entry.name))
        };
        Ok(Self::new(saved.model.clone(), &Options::default(), steps, Arc::new(values))
            .starting_from(saved))
    }

    /// Resumes from a checkpoint, with the random gradients that an unbroken run would have had next.
    pub fn resumed_at_random(saved: &SavedModel, steps: usize, seed: u64) -> Self {
        let random = Self::random(saved.model.clone(), &Options::default(), steps, seed);
        Self { first_step: saved.steps, ..random.starting_from(saved) }
    }

    fn starting_from(mut self, saved: &SavedModel) -> Self {
        self.steps.iter_mut().for_each(|step| step.options = saved.options.clone());
        (self.resume, self.resumes_inexact) = (Some(saved.folder.clone()), saved.inexact);
        Self { idle_options: saved.options.clone(), saved_tensor_core: saved.tensor_core, ..self }
    }

    fn new(model: Model, options: &Options, steps: usize, values: Values) -> Self {
        let idle_options = vec![options.clone()];
        let steps =
            vec![Step { options: idle_options.clone(), logits: None, offload: None }; steps];
        let (clip, resume, resumes_inexact, save, first_step) = (None, None, false, None, 0);
        Self {
            model,
            steps,
            clip,
            resume,
            resumes_inexact,
            saved_tensor_core: None,
            save,
            idle_options,
            first_step,
            values,
        }
    }

    /// The steps before this one, which end with a save, and the rest, which resume from it.
    pub fn split(&self, step: usize, folder: &Path) -> [Self; 2] {
        let whole = Self { idle_options: self.options().into(), ..self.clone() };
        let with_steps = |steps: &[Step]| Self { steps: steps.into(), ..whole.clone() };
        let (before, after) = self.steps.split_at(step);
        let (save, resume) = (Some((folder.into(), None)), Some(folder.into()));
        let first_step = self.first_step + step;
        [Self { save, ..with_steps(before) }, Self { resume, first_step, ..with_steps(after) }]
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

    /// The starting weight, or zeros if a checkpoint will overwrite it.
    pub fn weight(&self, entry: &Entry) -> Result<Array> {
        if self.resume.is_some() {
            return Ok(Array::zeros(entry.dtype, &entry.shape));
        }
        (self.values)(None, entry)?.ok_or_else(|| Error::tensor(&entry.name, "it has no weight"))
    }

    pub fn gradient(&self, step: usize, entry: &Entry) -> Result<Option<Array>> {
        (self.values)(Some(self.first_step + step), entry)
    }

    /// This problem under a layout, for forecasts.
    pub fn setup<'a>(&'a self, layout: &'a Layout, settings: &'a Settings) -> Setup<'a> {
        Setup { model: &self.model, layout, options: self.options(), settings }
    }

    /// Each group's options at the start.
    pub fn options(&self) -> &[Options] {
        self.steps.first().map_or(&self.idle_options, |step| &step.options)
    }
}

/// Checks each gradient against the shape of its weight in `source`.
fn open_gradients<'a>(
    paths: &[PathBuf],
    source: &Path,
    shape_of: impl Fn(&str) -> Option<&'a [usize]>,
) -> Result<Vec<TensorFile>> {
    let open = |path: &PathBuf| {
        let (file, source) = (TensorFile::open_model(path)?, source.display());
        for (name, gradient) in file.tensors() {
            let found = &gradient.shape;
            let refuse = |fault: String| Err(Error::file(path, format!("tensor {name} {fault}")));
            match shape_of(&name) {
                Some(shape) if shape == found => file.float_type(&name, gradient),
                Some(shape) => refuse(format!("has shape {found:?}, but {shape:?} in {source}")),
                None => refuse(format!("is not in {source}")),
            }?;
        }
        Ok(file)
    };
    paths.iter().map(open).collect()
}
