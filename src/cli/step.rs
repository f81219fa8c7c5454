//! `orthostep step`

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use serde_json::json;

use super::flags::{StepFlags, parse};
use super::inputs::Inputs;
use super::output::{FAILED_CHECK, Output, SUCCESS, count, note, open_device};
use super::ranks::{RankFlags, run_on_ranks};
use crate::inspect::PendingSave;
use crate::lab::launch::{Backend, RankRunner};
use crate::lab::model::{Problem, RunResult, files};
use crate::lab::parity::reference;
use crate::lab::workbench::require_exact;
use crate::{Device, Error, Layout, Offload, Result, Route, Settings};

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
    step: StepFlags,
    #[command(flatten)]
    ranks: RankFlags,
}

impl Step {
    pub fn run(&self, output: Output) -> Result<u8> {
        let (layout, mut problem) =
            (&self.layout, self.inputs.problem(&self.step.options, self.save.is_some())?);
        let settings = Settings { guard: !self.no_guard, ..self.step.settings()? };
        let mut ranks = self.ranks.resolve()?;
        if ranks.backend != Backend::Cuda {
            ranks.tensor_core = ranks.tensor_core.or(problem.saved_tensor_core);
        }
        let output = output.marked(&settings)?.inexact_if(problem.resumes_inexact);
        problem.save = self.save.clone().map(|folder| (folder, None));
        if ranks.is_leader() {
            self.out.as_deref().map_or(Ok(()), files::check_writable)?;
            if let Some((folder, extra)) = &mut problem.save {
                // Fails now if a checkpoint could not be saved there later.
                PendingSave::begin(folder)?;
                *extra = self.inputs.untouched(&problem.model)?;
            }
            problem.setup(layout, &settings).require_host_memory(ranks.backend != Backend::Cuda)?;
        }

        if ranks.backend == Backend::Oracle {
            if layout.world_size() > 1 || ranks.env.is_some() {
                let reason =
                    "the oracle works on whole tensors, in one process; use cpu for a layout";
                return Err(Error::option("backend", reason));
            }
            Backend::Oracle.check_kernels(&settings)?;
            let (_, device) = open_device(Backend::Oracle, ranks.tensor_core)?;
            RankRunner::check_resumable(&problem)?;
            let result = reference::run_on(device.emulated, &problem, settings.guard)?;
            return self.finish(&problem, &result, &device, (ranks.backend, Offload::None), output);
        }
        let started = ranks.env.as_ref().map_or(layout.world_size(), |env| env.world_size);
        if started != layout.world_size() {
            let needed = count(layout.world_size(), "rank");
            let reason = format!("{layout} has {needed}, but {started} were started");
            return Err(Error::Layout(reason));
        }
        let work = |runner: &RankRunner| {
            if runner.is_leader() {
                require_exact(&runner.device, &problem.options()[0].iteration, &settings)?;
            }
            let results = runner.run(&problem, layout, &settings)?;
            if !runner.is_leader() {
                return Ok(SUCCESS);
            }
            let whole = RunResult::assemble(&results, &problem.model, layout)?;
            drop(results);
            self.finish(&problem, &whole, &runner.device, (ranks.backend, settings.offload), output)
        };
        run_on_ranks(&ranks, layout.world_size(), work, None)
    }

    fn finish(
        &self,
        problem: &Problem,
        result: &RunResult,
        device: &Device,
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
        for (step, tensor) in (1..).zip(&result.skipped) {
            let Some(tensor) = tensor else { continue };
            let file = self.inputs.grads.get(step - 1);
            let source = file.map_or(String::new(), |path| format!(" ({})", path.display()));
            let reason = format!("the gradient of {tensor} has a NaN, an infinity or a huge value");
            note(format!("step {step}{source} was skipped: {reason}"));
            skipped.push(json!({"step": step, "tensor": tensor}));
        }
        if let Some(name) = result.still_zero_under_hyperball(problem) {
            note(format!("{name} is all zeros, and hyperball never moves it; route it to adamw"));
        }
        if !result.product_kernels.is_empty() {
            note(format!("products: {}", result.product_kernels.join(", ")));
        }
        if let Some(kind) = result.registration {
            note(format!("registration of exchange buffers: {kind}"));
        }
        let tensor_core = device.tensor_core()?;
        if let Some(saved) = problem.saved_tensor_core.filter(|&saved| Some(saved) != tensor_core) {
            note(format!(
                "the checkpoint's run rounded as {saved}, and this one does not, so its bits differ from an unbroken run's"
            ));
        }
        let tensors = &problem.model.tensors;
        let adamw = tensors.iter().filter(|entry| entry.route == Route::AdamW).count();
        let (muon, steps) = (tensors.len() - adamw, problem.steps.len() - skipped.len());
        let (taken, digest) =
            (format!("{} on {}", count(steps, "step"), count(muon, "tensor")), result.digest());
        output.text(format!("{taken} by Muon and {adamw} by AdamW, under {}", self.layout));
        output.text(format!("digest of weights and state: {digest}"));
        let norms: Vec<f64> = result.grad_norms.iter().flatten().copied().collect();
        if let Some(norm) = norms.last() {
            output.text(format!("norm of the last gradients, before clipping: {norm:.6e}"));
        }
        let mut record = json!({
            "backend": backend.to_string(),
            "tensor_core": tensor_core,
            "layout": self.layout.to_string(),
            "offload": offload,
            "kernels": result.product_kernels,
            "muon_tensors": muon,
            "adamw_tensors": adamw,
            "steps": steps,
            "skipped": skipped,
            "digest": digest,
        });
        if !norms.is_empty() {
            record["grad_norms"] = json!(norms);
        }
        output.record(&record);
        Ok(if skipped.is_empty() { SUCCESS } else { FAILED_CHECK })
    }
}
