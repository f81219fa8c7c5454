//! `orthostep step`

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use clap::{ArgGroup, Args};
use serde_json::json;

use super::flags::{StepFlags, parse};
use super::input_files::{InputFiles, checkpoint_files, protect_checkpoint};
use super::inputs::Inputs;
use super::limits::require_runnable;
use super::output::{FAILED_CHECK, Output, SUCCESS, count, note};
use super::progress::{Progress, forecast_on_cpu};
use super::ranks::{RankFlags, run_on_ranks};
use super::staged_save::StagedSave;
use super::staging::Staging;
use crate::inspect::PendingSave;
use crate::lab::launch::{Backend, RankRunner, TransportKind};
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
        if ranks.backend == Backend::Oracle {
            ranks.transport = TransportKind::Local;
        }
        let output = output.marked(&settings)?.inexact_if(problem.resumes_inexact);
        let started = ranks.env.as_ref().map_or(layout.world_size(), |env| env.world_size);
        if ranks.backend == Backend::Oracle && (layout.world_size() > 1 || ranks.env.is_some()) {
            let reason = "the oracle works on whole tensors, in one process; use cpu for a layout";
            return Err(Error::option("backend", reason));
        }
        if started != layout.world_size() {
            let needed = count(layout.world_size(), "rank");
            let reason = format!("{layout} has {needed}, but {started} were started");
            return Err(Error::Layout(reason));
        }
        ranks.check_size(started)?;
        let (inputs, on_cpu) = (self.inputs.files(&settings)?, ranks.backend != Backend::Cuda);
        let (mut extra, mut flops) = (None, 0.0);
        if ranks.is_leader() {
            self.check_outputs(&inputs)?;
            flops = require_runnable(problem.setup(layout, &settings), on_cpu)?;
            if self.save.is_some() {
                extra = self.inputs.untouched(&problem.model)?;
            }
        }

        let work = |runner: &RankRunner| {
            let save = self.save.as_ref().map(|folder| {
                runner.broadcast(folder.exists()).map(|exists| StagedSave::new(folder, exists))
            });
            let save = save.transpose()?;
            problem.save = save.as_ref().map(|save| (save.folder.clone(), extra));
            let begin_save = || save.iter().try_for_each(StagedSave::begin);
            if !runner.is_leader() {
                return runner.run(&problem, layout, &settings).map(|_| SUCCESS);
            }

            if on_cpu {
                forecast_on_cpu(flops * problem.steps.len() as f64);
            }
            let (problem, progress) = with_progress(problem);
            let (whole, offload) = if ranks.backend == Backend::Oracle {
                Backend::Oracle.check_kernels(&settings)?;
                RankRunner::check_resumable(&problem).and_then(|()| begin_save())?;
                (
                    reference::run_on(runner.device.emulated, &problem, settings.guard)?,
                    Offload::None,
                )
            } else {
                require_exact(&runner.device, &problem.options()[0].iteration, &settings)?;
                let results = runner.run_with(&problem, layout, &settings, &begin_save)?;
                (RunResult::assemble(&results, &problem.model, layout)?, settings.offload)
            };
            let staging = self.stage(&problem, &whole, &inputs)?;
            drop(progress);
            let status =
                self.print(&problem, &whole, &runner.device, (ranks.backend, offload), output)?;
            // A rank that has been lost in the meantime fails the command.
            runner.process.iter().try_for_each(|process| process.check())?;
            staging.commit_with(|| save.iter().try_for_each(StagedSave::commit))?;
            self.save.as_ref().inspect(|folder| note(format!("saved to {}", folder.display())));
            Ok(status)
        };
        run_on_ranks(&ranks, layout.world_size(), work, None)
    }

    /// Fails now if an output could not be written later, or would replace an input or the other output.
    fn check_outputs(&self, inputs: &InputFiles) -> Result<()> {
        if let Some(out) = &self.out {
            let mut checkpoints = self.inputs.resume.iter().chain(&self.save);
            checkpoints.try_for_each(|folder| protect_checkpoint(folder, out))?;
            inputs.check_output(out)?;
        }
        let Some(folder) = &self.save else { return Ok(()) };
        let inputs = inputs.clone().with(&self.inputs.weights);
        // A model's folder would be taken for a checkpoint from then on.
        if folder.is_dir() {
            inputs.protect(folder)?;
        }
        checkpoint_files(folder).try_for_each(|file| inputs.protect(&file))?;
        PendingSave::begin(folder).map(drop)
    }

    fn stage<'a>(
        &self,
        problem: &Problem,
        result: &RunResult,
        inputs: &'a InputFiles,
    ) -> Result<Staging<'a>> {
        if !self.no_guard {
            result.check_finite(problem)?;
        }
        let mut staging = Staging::new(inputs);
        if let Some(out) = &self.out {
            let weights: Vec<_> =
                result.tensors.iter().map(|(name, state)| (name.as_str(), &state.weight)).collect();
            staging.add(out, &files::serialize(out, &weights, self.inputs.base()?.as_ref())?)?;
        }
        Ok(staging)
    }

    /// Returns the exit status.
    fn print(
        &self,
        problem: &Problem,
        result: &RunResult,
        device: &Device,
        (backend, offload): (Backend, Offload),
        output: Output,
    ) -> Result<u8> {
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
            note(format!(
                "{name} has a matrix that is all zeros, and hyperball never moves it; route it to adamw"
            ));
        }
        if problem.has_idle_stochastic_rounding() {
            note("stochastic rounding has no effect, as no weight or momentum is bf16");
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

/// A step has begun when one of its gradients is asked for.
fn with_progress(problem: Problem) -> (Problem, Progress) {
    let progress = Progress::counting("steps", problem.steps.len());
    // A resumed run does not count from 0.
    let (bar, first) = (progress.bar.clone(), AtomicUsize::new(usize::MAX));
    let counted = problem.map_gradients(move |step, _, gradient| {
        bar.set_position(step.saturating_sub(first.fetch_min(step, Ordering::Relaxed)) as u64);
        Some(gradient)
    });
    (counted, progress)
}
