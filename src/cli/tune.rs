//! `orthostep tune`

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::SUCCESS;
use super::bench::GpuFlag;
use super::flags::{OptionFlags, PipelineFlags, parse};
use super::output::{Output, note};
use crate::kernel::{BatchShape, Choice, Kit, Tuning};
use crate::lab::bench::Workloads;
use crate::lab::forecast::Setup;
use crate::lab::tune::Search;
use crate::lab::{Model, files};
use crate::plan::plan_orthogonalize;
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
    options: OptionFlags,
    #[command(flatten)]
    pipeline: PipelineFlags,
}

impl Tune {
    pub fn run(&self, output: Output) -> Result<u8> {
        let (options, settings) =
            (&[self.options.options()?], &Settings { tuning: None, ..self.pipeline.settings()? });
        let (iteration, mut batches) = (&options[0].iteration, BTreeSet::new());
        for name in &self.shapes {
            batches.extend(
                plan_orthogonalize(Workloads::get().batch(name)?, iteration, settings, [false; 2])
                    .batches(),
            );
        }
        if let Some(model) = &self.model {
            let model = &Model::load(model)?.routed(&self.options.routing())?;
            batches.extend(Setup { model, layout: &self.layout, options, settings }.batches()?);
        }
        files::check_writable(&self.out)?;
        let mut table =
            if self.out.exists() { Tuning::read(&self.out)? } else { Tuning::default() };
        let (kit, output, device) =
            (Kit::load(settings)?, output.marked(settings)?, self.gpu.open()?);

        let (mut rows, mut done) = (Vec::new(), Vec::<BatchShape>::new());
        for shape in batches.into_iter().rev() {
            // An entry serves batches down to half its size.
            if done.iter().any(|other| {
                (other.rows, other.columns) == (shape.rows, shape.columns)
                    && other.batch <= 2 * shape.batch
            }) {
                continue;
            }
            done.push(shape);
            note(format!("tuning {shape}"));
            let mut listener = |choice: Choice, ms: Option<f64>| {
                output.record(&json!({"shape": shape.to_string(), "candidate": choice.to_string(), "ms": ms, "equal": ms.is_some()}));
                ms.is_none().then(|| note(format!("dropped, as its bits differ: {choice}")));
            };
            let tuned = Search::new(&device, &kit, iteration, shape, settings.inexact)?
                .run(&mut listener)?;
            output.record(&tuned);
            let [default_ms, ms] = [tuned.default_ms, tuned.ms]
                .map(|ms| ms.map_or("-".into(), |ms| format!("{ms:.4}")));
            let choice = if tuned.choice == Choice::default() {
                "the rule's".into()
            } else {
                tuned.choice.to_string()
            };
            rows.push([shape.to_string(), default_ms, ms, choice]);
            table.entries.retain(|entry| entry.shape != tuned.shape);
            table.entries.push(tuned);
            files::write_bytes(&self.out, format!("{:#}\n", json!(table)).as_bytes())?;
        }
        output.table(["batch", ">ms by rule", ">ms tuned", "choice"], &rows);
        Ok(SUCCESS)
    }
}
