//! `orthostep step`

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::backend::Backend;
use super::flags::{OptionFlags, PipelineFlags, parse};
use super::output::{Output, count, note};
use super::ranks::RankFlags;
use super::{FAILED_CHECK, SUCCESS};
use crate::lab::files::{self, TensorFile};
use crate::lab::forecast::{self, Setup};
use crate::lab::{Model, Problem, Snapshot, reference};
use crate::{Error, Layout, Result, Route, Settings};

#[derive(Args)]
pub(super) struct Step {
    /// The weights, as safetensors
    #[arg(long, value_name = "FILE", required_unless_present = "model", requires_all = ["grads", "out"])]
    weights: Option<PathBuf>,
    /// One file of gradients for each step. A tensor with no gradient passes through unchanged
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "weights")]
    grads: Vec<PathBuf>,
    /// Where to write every tensor of the weights
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// In place of files, random weights and gradients for a built-in model, a manifest or a model's files
    #[arg(long, conflicts_with_all = ["weights", "grads"])]
    model: Option<String>,
    /// The steps to take on random gradients
    #[arg(long, default_value_t = 3, conflicts_with = "weights", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    steps: u32,
    /// The seed of the random values
    #[arg(long, default_value_t = 0, conflicts_with = "weights")]
    seed: u64,
    /// How tensors are spread over ranks, such as fsdp8 or pp2_hsdp2x4_ep2
    #[arg(long, default_value = "single", value_parser = parse::<Layout>)]
    layout: Layout,
    /// Take a step even if its gradients hold a NaN, an infinity or a huge value
    #[arg(long)]
    no_guard: bool,
    #[command(flatten)]
    options: OptionFlags,
    #[command(flatten)]
    pipeline: PipelineFlags,
    #[command(flatten)]
    ranks: RankFlags,
}

impl Step {
    pub fn run(&self, output: Output) -> Result<u8> {
        let (options, routing, layout) =
            (self.options.options()?, self.options.routing(), &self.layout);
        let settings = Settings { guard: !self.no_guard, ..self.pipeline.settings()? };
        let problem = match (&self.weights, &self.model) {
            (Some(weights), _) => Problem::from_files(weights, &self.grads, &options, &routing)?,
            (None, model) => {
                let model = Model::load(model.as_deref().unwrap_or_default())?.routed(&routing)?;
                Problem::random(model, &options, self.steps as usize, self.seed)
            }
        };
        let ranks = self.ranks.resolve()?;
        if ranks.seat.as_ref().is_none_or(|seat| seat.rank == 0) {
            self.out.as_deref().map_or(Ok(()), files::check_writable)?;
            let totals = Setup {
                model: &problem.model,
                layout,
                options: problem.options(),
                settings: &settings,
            }
            .totals()?;
            forecast::require_host_bytes(
                forecast::host_bytes(&problem.model, &totals, ranks.backend != Backend::Cuda),
                "",
            )?;
        }

        if ranks.backend == Backend::Oracle {
            if layout.world_size() > 1 || ranks.seat.is_some() {
                return Err(Error::option(
                    "backend",
                    "the oracle works on whole tensors, in one process; use cpu for a layout",
                ));
            }
            note("backend: oracle");
            return self.finish(
                &problem,
                &reference::run(&problem, settings.guard)?,
                ranks.backend,
                output,
            );
        }
        if let Some(seat) =
            ranks.seat.as_ref().filter(|seat| seat.world_size != layout.world_size())
        {
            return Err(Error::Layout(format!(
                "{layout} has {}, but {} were started",
                count(layout.world_size(), "rank"),
                seat.world_size
            )));
        }
        let work = |world: &crate::lab::World| {
            let snapshots = world.run(&problem, layout, &settings)?;
            if !world.leads() {
                return Ok(SUCCESS);
            }
            let whole = Snapshot::assemble(&snapshots, &problem.model, layout)?;
            drop(snapshots);
            self.finish(&problem, &whole, ranks.backend, output)
        };
        ranks.run(layout.world_size(), work, None)
    }

    fn finish(
        &self,
        problem: &Problem,
        result: &Snapshot,
        backend: Backend,
        output: Output,
    ) -> Result<u8> {
        if !self.no_guard {
            result.check_finite(problem)?;
        }
        if let Some(out) = &self.out {
            let weights: Vec<_> =
                result.tensors.iter().map(|(name, state)| (name.as_str(), &state.weight)).collect();
            files::write(
                out,
                &weights,
                self.weights.as_deref().map(TensorFile::open).transpose()?.as_ref(),
            )?;
        }

        let mut skipped = Vec::new();
        for (index, tensor) in result
            .skipped
            .iter()
            .enumerate()
            .filter_map(|(index, tensor)| Some((index, tensor.as_ref()?)))
        {
            let source = self
                .grads
                .get(index)
                .map_or(String::new(), |path| format!(" ({})", path.display()));
            note(format!(
                "step {}{source} was skipped: the gradient of {tensor} has a NaN, an infinity or a huge value",
                index + 1
            ));
            skipped.push(json!({"step": index + 1, "tensor": tensor}));
        }
        if !result.product_kernels.is_empty() {
            note(format!("products: {}", result.product_kernels.join(", ")));
        }
        let adamw =
            problem.model.tensors.iter().filter(|entry| entry.route == Route::AdamW).count();
        let (muon, steps, digest) = (
            problem.model.tensors.len() - adamw,
            problem.steps.len() - skipped.len(),
            result.digest(),
        );
        output.text(format!(
            "{} on {} by Muon and {adamw} by AdamW, under {}",
            count(steps, "step"),
            count(muon, "tensor"),
            self.layout
        ));
        output.text(format!("digest of weights and state: {digest}"));
        output.record(&json!({
            "backend": backend.name(),
            "layout": self.layout.to_string(),
            "kernels": result.product_kernels,
            "muon_tensors": muon,
            "adamw_tensors": adamw,
            "steps": steps,
            "skipped": skipped,
            "digest": digest,
        }));
        Ok(if skipped.is_empty() { SUCCESS } else { FAILED_CHECK })
    }
}
