//! `orthostep tune`

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::flags::{GpuFlag, StepFlags, parse};
use super::input_files::InputFiles;
use super::output::{Output, SUCCESS, note};
use super::progress::Progress;
use super::staging::Staging;
use super::table::Row;
use crate::inspect::{Choice, KernelConfig, Tuning};
use crate::lab::model::forecast::Setup;
use crate::lab::workbench::{Tuner, batches_to_tune};
use crate::{Layout, Result, Settings};

#[derive(Args)]
pub(super) struct Tune {
    /// Workloads of `bench orthogonalize`, or shapes such as 16x1024x4096
    #[arg(value_name = "SHAPE", required_unless_present = "model")]
    shapes: Vec<String>,
    /// Tune the batches that a step of this model has
    #[arg(long)]
    model: Option<String>,
    /// The layout that it will run under
    #[arg(long, default_value = "single", requires = "model", value_parser = parse::<Layout>)]
    layout: Layout,
    /// The table, for --tuning. Its entries for other shapes are kept
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    gpu: GpuFlag,
    #[command(flatten)]
    step: StepFlags,
}

impl Tune {
    pub fn run(&self, output: Output) -> Result<u8> {
        let (options, settings) =
            (&[self.step.options.options()?], &Settings { tuning: None, ..self.step.settings()? });
        let model =
            self.model.as_ref().map(|name| self.step.options.model(name, None)).transpose()?;
        let (iteration, layout) = (&options[0].iteration, &self.layout);
        model.iter().try_for_each(|model| model.check_layout(layout))?;
        let setup = model.as_ref().map(|model| Setup { model, layout, options, settings });
        let batches = batches_to_tune(&self.shapes, setup, iteration, settings)?;
        let inputs = InputFiles::new(self.model.as_deref(), settings)?;
        inputs.check_output(&self.out)?;
        let mut table =
            if self.out.exists() { Tuning::read(&self.out)? } else { Tuning::default() };
        let (kernels, output, device) =
            (KernelConfig::load(settings)?, output.marked(settings)?, self.gpu.open()?);

        let (mut rows, progress) = (Vec::new(), Progress::counting("batches", batches.len()));
        for shape in batches {
            note(format!("tuning {shape}"));
            let mut listener = |choice: Choice, ms: Option<f64>| {
                output.record(&json!({"shape": shape.to_string(), "candidate": choice.to_string(), "ms": ms, "equal": ms.is_some()}));
                ms.is_none().then(|| note(format!("dropped, as its bits differ: {choice}")));
            };
            let tuned = Tuner::new(&device, &kernels, iteration, shape, settings.inexact)?
                .run(&mut listener)?;
            output.record(&tuned);
            let is_default = tuned.choice == Choice::default();
            let choice = if is_default { "default".into() } else { tuned.choice.to_string() };
            let row = Row::default()
                .text("batch", shape)
                .fixed("default ms", tuned.default_ms, 4)
                .fixed("ms tuned", tuned.ms, 4)
                .text("choice", choice);
            rows.push(row);
            table.entries.retain(|entry| entry.shape != tuned.shape);
            table.entries.push(tuned);
            progress.bar.inc(1);
        }
        drop(progress);
        let mut staging = Staging::new(&inputs);
        staging.add(&self.out, format!("{:#}\n", json!(table)).as_bytes())?;
        output.table(rows);
        staging.commit().map(|_| SUCCESS)
    }
}
