//! `orthostep kernels check`

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use clap::Args;
use serde_json::json;

use crate::cli::backend::Backend;
use crate::cli::flags::{IterationFlags, KernelFlags};
use crate::cli::output::{Output, note};
use crate::cli::{FAILED_CHECK, SUCCESS};
use crate::kernel::{BatchShape, Kit};
use crate::lab::bench::Workloads;
use crate::lab::forecast;
use crate::lab::trial::{Report, Trial};
use crate::{Device, Error, Iteration, Result, Settings};

const BUILDS: [&str; 2] = ["shipped", "edited"];

#[derive(Args)]
pub(in crate::cli) struct Check {
    /// Workloads of `bench orthogonalize`, or shapes such as 16x1024x4096. The two defaults take different product kernels
    #[arg(value_name = "SHAPE", default_values = ["gpt2-mlp", "tiny-experts"])]
    shapes: Vec<String>,
    /// Seconds after which a kernel counts as hung
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    time_limit: u32,
    #[command(flatten)]
    iteration: IterationFlags,
    #[command(flatten)]
    kernel: KernelFlags,
}

impl Check {
    pub fn run(&self, output: Output) -> Result<u8> {
        let (settings, iteration) = (self.kernel.settings(), self.iteration.options()?.iteration);
        let shapes = self
            .shapes
            .iter()
            .map(|name| Workloads::get().batch(name))
            .collect::<Result<Vec<_>>>()?;
        let mut builds = vec![Kit::load(&Settings { kernel_dir: None, ..settings.clone() })?];
        builds.extend(settings.kernel_dir.as_ref().map(|_| Kit::load(&settings)).transpose()?);
        let outputs = [output, output.marked(&settings)?];
        let (backend, reason) = Backend::Auto.resolve()?;
        let device = backend.open(0)?;
        let gpu = Some(&device).filter(|_| backend == Backend::Cuda);
        match gpu {
            Some(_) => backend.announce(&device, &reason)?,
            None => note(format!("compiling for an H100, and running nothing{reason}")),
        }

        let trial = |&[batch, rows, columns]: &[usize; 3]| {
            gpu.map_or(Ok(()), |_| forecast::require_host_bytes(12 * batch * rows * columns, ""))?;
            Trial::new(gpu, BatchShape { batch, rows, columns }, &iteration, &builds)
        };
        let trials = shapes.iter().map(trial).collect::<Result<Vec<_>>>()?;
        Trial::compile_all(&trials)?;
        let (mut passed, mut tried) = (true, Vec::new());
        for (name, trial) in self.shapes.iter().zip(&trials) {
            let mut reports = trial.compile()?;
            watched(self.time_limit, |running| {
                trial.run(&mut reports, settings.inexact, true, running)
            })?;
            tried.extend(reports.iter().flatten().map(|report| report.kernel));
            passed &= show(name, &reports, &device, settings.inexact, outputs);
        }
        for kernel in builds[0].sources.files.keys().filter_map(|file| file.strip_suffix(".cu")) {
            if !tried.contains(&kernel)
                && builds
                    .iter()
                    .any(|kit| kit.sources.of(kernel)[0] != builds[0].sources.of(kernel)[0])
            {
                note(format!(
                    "{kernel}.cu is edited, but none of these shapes takes it; give another shape, or --product"
                ));
            }
        }
        Ok(if passed { SUCCESS } else { FAILED_CHECK })
    }
}

/// Returns whether every kernel passes.
fn show(
    workload: &str,
    builds: &[Vec<Report>],
    device: &Device,
    inexact: bool,
    outputs: [Output; 2],
) -> bool {
    let mut all: Vec<(usize, &Report)> = (0..)
        .zip(builds)
        .flat_map(|(build, own)| own.iter().map(move |report| (build, report)))
        .collect();
    all.sort_by_key(|(_, report)| {
        builds.iter().flatten().position(|other| other.kernel == report.kernel)
    });
    let (mut rows, mut passed, output) = (Vec::new(), true, outputs[0]);
    for &(build, report) in &all {
        let tolerated =
            |finding: &crate::lab::trial::Finding| inexact && build > 0 && finding.is_tolerable();
        let verdict = match &report.finding {
            _ if device.gpu().is_none() => "not run",
            None => "equal",
            Some(finding) if tolerated(finding) => "inexact, close to f64",
            Some(_) => "differs",
        };
        passed &= verdict != "differs";
        let mut record = json!(report);
        [record["workload"], record["build"], record["verdict"]] =
            [workload, BUILDS[build], verdict].map(|text| json!(text));
        outputs[build].measured("kernel", device, &record);
        let (ms, or_dash) = (report.timing.map(|timing| timing.ms), |text: Option<String>| {
            text.unwrap_or("-".into())
        });
        let [registers, spills, shared] =
            [report.registers, report.spill_bytes, report.shared_bytes].map(|n| n.to_string());
        let share = or_dash(
            report.floor_ms.zip(ms).map(|(floor, ms)| format!("{:.0}%", 100.0 * floor / ms)),
        );
        let ms = or_dash(ms.map(|ms| format!("{ms:.4}")));
        rows.push([
            report.kernel.into(),
            BUILDS[build].into(),
            ms,
            share,
            registers,
            spills,
            shared,
            verdict.into(),
        ]);
    }
    output.text(format!("\n{workload}"));
    output.table(
        [
            "kernel",
            "build",
            ">ms",
            ">of floor",
            ">registers",
            ">spill bytes",
            ">shared bytes",
            "bits",
        ],
        &rows,
    );
    for &(build, report) in &all {
        if report.variants[0] != report.kernel {
            output.text(format!("{} variants: {}", BUILDS[build], report.variants.join(", ")));
        }
        report
            .warnings
            .iter()
            .for_each(|warning| note(format!("{} {}: {warning}", BUILDS[build], report.kernel)));
    }
    for (build, report) in all {
        report.finding.iter().for_each(|finding| {
            output.text(format!("\n{} {}.cu, at {finding}", BUILDS[build], report.kernel))
        });
    }
    passed
}

/// A hung kernel cannot be stopped, nor its memory freed, so only ending the process ends the wait.
fn watched(seconds: u32, work: impl FnOnce(&dyn Fn(&str)) -> Result<()>) -> Result<()> {
    let (sender, receiver) = mpsc::channel::<String>();
    let watch = move || {
        let mut last = receiver.recv().ok()?;
        loop {
            match receiver.recv_timeout(Duration::from_secs(seconds.into())) {
                Ok(kernel) => last = kernel,
                Err(RecvTimeoutError::Disconnected) => return Some(()),
                Err(RecvTimeoutError::Timeout) => {
                    note(format!(
                        "error: kernel {last} has not finished in {seconds} s, and counts as hung"
                    ));
                    std::process::exit(FAILED_CHECK.into());
                }
            }
        }
    };
    std::thread::Builder::new()
        .spawn(watch)
        .map_err(|error| Error::driver("starting a thread", error))?;
    work(&|kernel| _ = sender.send(kernel.into()))
}

/// A quick trial of edited kernels that are not marked as inexact, so that other bits do not pass for ours.
pub(in crate::cli) fn require_exact(
    device: &Device,
    iteration: &Iteration,
    settings: &Settings,
) -> Result<()> {
    let Some(folder) =
        settings.kernel_dir.as_ref().filter(|_| !settings.inexact && device.gpu().is_some())
    else {
        return Ok(());
    };
    let builds = [Kit::load(settings)?];
    let trial = |[batch, rows, columns]: [usize; 3]| {
        Trial::new(Some(device), BatchShape { batch, rows, columns }, iteration, &builds)
    };
    let trials = [trial([20, 640, 904])?, trial([5, 72, 200])?];
    Trial::compile_all(&trials)?;
    for trial in &trials {
        let mut reports = trial.compile()?;
        watched(120, |running| trial.run(&mut reports, false, false, running))?;
        if let Some(finding) = reports[0].iter().find_map(|report| report.finding.as_ref()) {
            return Err(Error::file(
                folder,
                format!(
                    "its kernels change the bits, which needs --inexact. They differ at {finding}"
                ),
            ));
        }
    }
    Ok(())
}
