//! Where `orthostep step` gets its weights and gradients.

use std::path::PathBuf;
use std::sync::Arc;

use clap::{ArgGroup, Args};

use super::flags::OptionFlags;
use super::input_files::InputFiles;
use crate::lab::model::files::TensorFile;
use crate::lab::model::{Model, Problem, SavedModel};
use crate::{Error, Options, Result, Settings};

#[derive(Args)]
#[command(group = ArgGroup::new("start").args(["weights", "model", "resume"]).required(true).multiple(true))]
pub(super) struct Inputs {
    /// The weights, as safetensors
    #[arg(long, value_name = "FILE", requires = "results")]
    pub weights: Option<PathBuf>,
    /// One file of gradients for each step. A tensor with no gradient passes through unchanged
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "results", required_unless_present_any = ["model", "resume", "save"])]
    pub grads: Vec<PathBuf>,
    /// Take the weights, state, routes and options from a checkpoint. Options given here replace its own
    #[arg(long, value_name = "DIR")]
    pub resume: Option<PathBuf>,
    /// In place of files, random weights and gradients for a built-in model, a manifest or a model's files
    #[arg(long, conflicts_with_all = ["weights", "grads"])]
    model: Option<String>,
    /// The steps to take on random gradients
    #[arg(long, default_value_t = 3, requires = "model", conflicts_with_all = ["weights", "grads"], value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    steps: u32,
    /// The seed of the random values
    #[arg(long, default_value_t = 0, requires = "model", conflicts_with_all = ["weights", "grads"])]
    seed: u64,
}

impl Inputs {
    /// With `saving`, every weight gets state, since a resumed run may have gradients for any.
    pub fn problem(&self, flags: &OptionFlags, saving: bool) -> Result<Problem> {
        let steps = self.steps as usize;
        let Some(folder) = &self.resume else {
            let options = flags.options()?;
            let Some(weights) = &self.weights else {
                let model = flags.model(self.model.as_deref().unwrap_or_default(), None)?;
                return Ok(Problem::random(model, &options, steps, self.seed));
            };
            let problem =
                Problem::from_files(weights, &self.grads, &options, &flags.routing(), saving)?;
            if saving && problem.model.tensors.is_empty() {
                let reason = "it has no F32 or BF16 tensor, so a checkpoint would have nothing to step; convert it";
                return Err(Error::file(weights, reason));
            }
            return Ok(problem);
        };

        let mut saved = SavedModel::open(folder)?;
        if saved.model.tensors.is_empty() {
            return Err(Error::file(folder, "the checkpoint has no F32 or BF16 tensor to step"));
        }
        for options in &mut saved.options {
            let lines = |it: &Options| it.normuon.then_some(it.normuon_axis);
            let (before, changed) = (lines(options), flags.applied_to(options.clone())?);
            if lines(&changed) != before {
                let reason =
                    "it and its axis must be as they were saved, since they decide the state";
                return Err(Error::option("--normuon", reason));
            }
            *options = changed;
        }
        saved.override_routes(&flags.routing());
        self.weights.iter().try_for_each(|path| saved.check_weights_file(path))?;
        let Some(model) = &self.model else { return Problem::resumed(&saved, &self.grads) };
        saved.check_is_of(&Model::load(model)?, model)?;
        Ok(Problem::resumed_at_random(&saved, steps, self.seed))
    }

    /// What is read, but for the weights and the checkpoint, which a step may replace by their successors.
    pub fn files(&self, settings: &Settings) -> Result<InputFiles> {
        Ok(InputFiles::new(self.model.as_deref(), settings)?.with(&self.grads))
    }

    /// The file with the metadata and the tensors that pass through.
    pub fn base(&self) -> Result<Option<TensorFile>> {
        let path = match (&self.weights, &self.resume) {
            (None, Some(resumed)) => SavedModel::open(resumed)?.extra,
            (weights, _) => weights.clone(),
        };
        path.as_deref().map(TensorFile::open).transpose()
    }

    /// A safetensors file of what passes through, if anything does.
    pub fn untouched(&self, model: &Model) -> Result<Option<Arc<[u8]>>> {
        let names = model.tensors.iter().map(|entry| entry.name.as_str()).collect();
        Ok(self.base()?.map_or(Ok(None), |base| base.without(&names))?.map(Arc::from))
    }
}
