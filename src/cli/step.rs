//! `orthostep step`

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use serde_json::json;

use super::backend::Backend;
use super::flags::{OptionFlags, PipelineFlags, parse};
use super::inputs::Inputs;
use super::kernels;
use super::output::{Output, count, note};
use super::ranks::RankFlags;
use super::{FAILED_CHECK, SUCCESS};
use crate::lab::files;
use crate::lab::forecast::{self, Setup};
use crate::lab::{Ending, Problem, Stored, reference};
use crate::{Error, Layout, Offload, Result, Route, Settings};

#[derive(Args)]
#[command(group = ArgGroup::new("results").multiple(true))]
pub(super) struct Step {
    #[command(flatten)]
    inputs: Inputs,
    /// Where to write every tensor of the weights
    #[arg(long, value_name = "FILE", group = "results")]
    out: Option<PathBuf>,
    /// Save a checkpoint after the last step, in place of any that is there
    #[arg(long, value_name = "DIR", group = "results")]
    save: Option<PathBuf>,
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
        let (layout, mut problem) =
            (&self.layout, self.inputs.problem(&self.options, self.save.is_some())?);
        let settings = Settings { guard: !self.no_guard, ..self.pipeline.settings()? };
        let ranks = self.ranks.resolve()?;
        let output = output
            .marked(&settings)?
            .inexact_if(problem.resume.as_deref().map_or(Ok(false), Stored::is_inexact)?);
        problem.save = self.save.clone().map(|folder| (folder, None));
        if ranks.seat.as_ref().is_none_or(|seat| seat.rank == 0) {
            self.out.as_deref().map_or(Ok(()), files::check_writable)?;
            if let Some((folder, extra)) = &mut problem.save {
                Stored::check_writable(folder)?;
                *extra = self.inputs.untouched(&problem.model)?;
            }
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
            Backend::Oracle.check_kernels(&settings)?;
            note("backend: oracle");
            return self.finish(
                &problem,
                &reference::run(&problem, settings.guard)?,
                (ranks.backend, Offload::None),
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
            if world.leads() {
                kernels::require_exact(&world.device, &problem.options()[0].iteration, &settings)?;
            }
            let endings = world.run(&problem, layout, &settings)?;
            if !world.leads() {
                return Ok(SUCCESS);
            }
            let whole = Ending::assemble(&endings, &problem.model, layout)?;
            drop(endings);
            self.finish(&problem, &whole, (ranks.backend, settings.offload), output)
        };
        ranks.run(layout.world_size(), work, None)
    }

    fn finish(
        &self,
        problem: &Problem,
        result: &Ending,
        (backend, offload): (Backend, Offload),
        output: Output,
    ) -> Result<u8> {
        if !self.no_guard {
            result.check_finite(problem)?;
        }
        if let Some(out) = &self.out {
            let weights: Vec<_> =
                result.tensors.iter().map(|(name, state)| (name.as_str(), &state.weight)).collect();
            files::write(out, &weights, self.inputs.base(self.save.as_deref())?.as_ref())?;
        }
        self.save.as_ref().inspect(|folder| note(format!("saved to {}", folder.display())));

        let mut skipped = Vec::new();
        for (index, tensor) in result
            .skipped
            .iter()
            .enumerate()
            .filter_map(|(index, tensor)| Some((index, tensor.as_ref()?)))
        {
            let source = self
                .inputs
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
        result
            .registration
            .inspect(|kind| note(format!("registration of exchange buffers: {kind}")));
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
            "offload": offload,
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
