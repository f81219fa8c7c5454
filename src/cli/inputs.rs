//! Where `orthostep step` gets its weights and gradients.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::{ArgGroup, Args};

use super::flags::OptionFlags;
use crate::lab::files::{self, TensorFile, dtype_of};
use crate::lab::{Entry, Model, Problem, Stored};
use crate::model::matches;
use crate::{DType, Result};

#[derive(Args)]
#[command(group = ArgGroup::new("start").args(["weights", "model", "resume"]).required(true).multiple(true))]
pub(super) struct Inputs {
    /// The weights, as safetensors
    #[arg(long, value_name = "FILE", requires = "results")]
    weights: Option<PathBuf>,
    /// One file of gradients for each step. A tensor with no gradient passes through unchanged
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "results", required_unless_present_any = ["model", "resume", "save"])]
    pub grads: Vec<PathBuf>,
    /// Take the weights, state, routes and options from a checkpoint. Options given here replace its own
    #[arg(long, value_name = "DIR")]
    resume: Option<PathBuf>,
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
    /// A problem that is `saved` has state for every weight, since later steps may have any gradients.
    pub fn problem(&self, flags: &OptionFlags, saved: bool) -> Result<Problem> {
        let steps = self.steps as usize;
        let Some(folder) = &self.resume else {
            let (options, routing) = (flags.options()?, flags.routing());
            return match &self.weights {
                Some(weights) => {
                    Problem::from_files(weights, &self.grads, &options, &routing, saved)
                }
                None => {
                    let model =
                        Model::load(self.model.as_deref().unwrap_or_default())?.routed(&routing)?;
                    Ok(Problem::random(model, &options, steps, self.seed))
                }
            };
        };

        let mut stored = Stored::open(folder)?;
        stored.options =
            stored.options.into_iter().map(|base| flags.applied_to(base)).collect::<Result<_>>()?;
        // A route that is not the saved one is then refused by the load.
        let routing = flags.routing();
        for entry in &mut stored.model.tensors {
            if routing.overrides.iter().any(|(pattern, _)| matches(pattern, &entry.name)) {
                entry.route = routing.route(&entry.name, &entry.shape).0;
            }
        }
        if let Some(path) = &self.weights {
            let file = TensorFile::open(path)?;
            let floats = file
                .tensors()
                .into_iter()
                .filter(|(_, info)| matches!(dtype_of(info.dtype), Some(DType::F32 | DType::Bf16)));
            let tensors = floats.map(|(name, info)| Entry::new(name, &info.shape)).collect();
            stored.check_is_of(&Model { tensors }, &path.display().to_string())?;
        }
        match &self.model {
            None => Problem::resumed(&stored, &self.grads),
            Some(model) => {
                stored.check_is_of(&Model::load(model)?, model)?;
                Ok(Problem::resumed_at_random(&stored, steps, self.seed))
            }
        }
    }

    /// The file with the metadata and the tensors that pass through. A checkpoint that has been `saved`
    /// may have replaced the one that was resumed from.
    pub fn base(&self, saved: Option<&Path>) -> Result<Option<TensorFile>> {
        let path = match (&self.weights, &self.resume) {
            (None, Some(resumed)) => Stored::open(saved.unwrap_or(resumed))?.extra,
            (weights, _) => weights.clone(),
        };
        path.as_deref().map(TensorFile::open).transpose()
    }

    /// A safetensors file of what passes through, if anything does.
    pub fn untouched(&self, model: &Model) -> Result<Option<Arc<[u8]>>> {
        let names: HashSet<&str> = model.tensors.iter().map(|entry| entry.name.as_str()).collect();
        let has_more = |base: &TensorFile| {
            base.header.metadata().is_some()
                || base.tensors().iter().any(|(name, _)| !names.contains(name.as_str()))
        };
        let Some(base) = self.base(None)?.filter(has_more) else { return Ok(None) };
        files::serialize(&base.path, &[], Some(&base), |name| names.contains(name))
            .map(|bytes| Some(bytes.into()))
    }
}
