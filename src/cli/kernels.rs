//! `orthostep kernels`

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use serde_json::json;

use super::dump::Dump;
use super::flags::{IterationFlags, KernelFlags};
use super::output::{FAILED_CHECK, Output, SUCCESS, announce, note};
use super::table::Row;
use crate::inspect::KernelConfig;
use crate::lab::launch::Backend;
use crate::lab::model::{Workloads, forecast};
use crate::lab::workbench::{
    CheckVerdict, KernelCheck, KernelReport, PassVerdict, RULE_KERNELS, check_passes, check_rules,
    export_kernels, unchecked_edits,
};
use crate::{Device, Result, Settings};

const BUILDS: [&str; 2] = ["shipped", "edited"];

#[derive(Subcommand)]
pub(super) enum Kernels {
    /// Write the sources, launch.json and a guide to both. An edited file is never overwritten
    Export {
        /// The folder, which is made if need be
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Show each kernel's time, resources and bits, edited beside shipped. With no GPU, its resources alone
    Check(Box<Check>),
    /// Write the PTX, CUBIN and SASS of each kernel of a step on one shape, with line information. Needs no GPU
    Dump(Box<Dump>),
}

impl Kernels {
    pub fn run(&self, output: Output) -> Result<u8> {
        match self {
            Self::Export { folder } => export(folder, output),
            Self::Check(check) => check.run(output),
            Self::Dump(dump) => dump.run(output),
        }
    }
}

fn export(folder: &Path, output: Output) -> Result<u8> {
    let (names, folder) = (export_kernels(folder)?, folder.display().to_string());
    output.record(&json!({"folder": folder, "files": names}));
    let next = format!("orthostep kernels check --kernel-dir {folder}");
    output.text(format!("Wrote {} files. Edit them, and then run: {next}", names.len()));
    Ok(SUCCESS)
}

#[derive(Args)]
pub(super) struct Check {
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
        let shapes = self.shapes.iter().map(|name| Workloads::get().batch(name));
        let shapes = shapes.collect::<Result<Vec<_>>>()?;
        let shipped = Settings { kernel_dir: None, ..settings.clone() };
        let builds = [&shipped].into_iter().chain(settings.kernel_dir.as_ref().map(|_| &settings));
        let builds = builds.map(KernelConfig::load).collect::<Result<Vec<_>>>()?;
        let outputs = [output, output.marked(&settings)?];
        let (backend, reason) = Backend::Auto.resolve()?;
        let device = backend.open(0, None)?;
        let gpu = Some(&device).filter(|_| backend == Backend::Cuda);
        match gpu {
            Some(_) => announce(backend, &device, &reason)?,
            None => note(format!("compiling for an H100, and running nothing{reason}")),
        }

        for shape in shapes.iter().filter(|_| gpu.is_some()) {
            forecast::require_host_bytes(12 * shape.iter().product::<usize>(), "")?;
        }
        let checks = KernelCheck::for_shapes(gpu, &shapes, &iteration, &builds)?;
        let (mut passed, mut checked) = (true, Vec::new());
        for (name, check) in self.shapes.iter().zip(checks) {
            let reports = check.run(self.time_limit, settings.inexact, true)?;
            checked.extend(reports.iter().flatten().map(|report| report.kernel));
            passed &= show(name, &reports, &device, settings.inexact, outputs);
        }
        if let Some(gpu) = gpu.filter(|_| settings.kernel_dir.is_some()) {
            checked.extend(RULE_KERNELS);
            if let Some(place) = check_rules(gpu, &settings, self.time_limit)? {
                note(format!("a step with the other rules differs from the shipped one: {place}"));
                passed &= settings.inexact;
            }
        }
        for file in unchecked_edits(&builds, &checked) {
            let advice = "give another shape, or --product";
            note(format!("{file} is edited, but none of these shapes takes it; {advice}"));
        }
        if !builds.iter().all(|it| it.sources.has_passes()) {
            let kernels = "momentum, norms, normalise and update";
            note(format!(
                "steps will not use passes.cuh, which needs {kernels} as this release has them"
            ));
        }
        if builds.iter().any(|it| it.sources.has_edited_passes()) {
            let verdict = gpu.map(|gpu| check_passes(gpu, &iteration, &settings, self.time_limit));
            let verdict = verdict.transpose()?.unwrap_or(PassVerdict::NotRun);
            passed &= !matches!(verdict, PassVerdict::Differs(_));
            note(match verdict {
                PassVerdict::Equal => {
                    "product.cu with passes.cuh gives the bits of the unfused kernels".into()
                }
                PassVerdict::Differs(place) => {
                    format!("product.cu with passes.cuh differs from the unfused kernels: {place}")
                }
                PassVerdict::NotRun => {
                    "product.cu is not checked with passes.cuh, as nothing here runs that".into()
                }
            });
        }
        Ok(if passed { SUCCESS } else { FAILED_CHECK })
    }
}

/// Prints each kernel's builds side by side. Returns whether every kernel passes.
fn show(
    workload: &str,
    builds: &[Vec<KernelReport>],
    device: &Device,
    inexact: bool,
    outputs: [Output; 2],
) -> bool {
    let mut all = Vec::new();
    for (build, reports) in builds.iter().enumerate() {
        all.extend(reports.iter().map(|report| (build, report)));
    }
    let order = |kernel| builds.iter().flatten().position(|other| other.kernel == kernel);
    all.sort_by_key(|(_, report)| order(report.kernel));
    let (mut passed, output) = (true, outputs[0]);
    output.text(format!("\n{workload}"));
    output.table(all.iter().map(|&(build, report)| {
        let verdict = report.verdict(device.gpu().is_some(), inexact && build > 0);
        passed &= verdict != CheckVerdict::Differs;
        let mut record = json!(report);
        [record["workload"], record["build"], record["verdict"]] =
            [workload, BUILDS[build], &verdict.to_string()].map(|text| json!(text));
        outputs[build].measured("kernel", device, &record);
        let ms = report.timing.map(|timing| timing.ms);
        let share = report.floor_ms.zip(ms).map(|(floor, ms)| 100.0 * floor / ms);
        Row::default()
            .text("kernel", report.kernel)
            .text("build", BUILDS[build])
            .fixed("ms", ms, 4)
            .number("of floor", share.map_or("-".into(), |share| format!("{share:.0}%")))
            .number("registers", report.registers)
            .number("spill bytes", report.spill_bytes)
            .number("shared bytes", report.shared_bytes)
            .text("bits", verdict)
    }));
    for &(build, KernelReport { kernel, variants, warnings, .. }) in &all {
        if variants[0] != *kernel {
            output.text(format!("{} variants: {}", BUILDS[build], variants.join(", ")));
        }
        warnings.iter().for_each(|warning| note(format!("{} {kernel}: {warning}", BUILDS[build])));
    }
    for (build, KernelReport { kernel, finding, .. }) in all {
        if let Some(finding) = finding {
            output.text(format!("\n{} {kernel}.cu, at {finding}", BUILDS[build]));
        }
    }
    passed
}
