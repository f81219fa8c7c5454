//! `orthostep timeline`

use std::path::PathBuf;

use clap::Args;
use orthostep_reports::{Report, chrome_trace};

use super::flags::{StepFlags, TensorCoreFlag, parse};
use super::input_files::InputFiles;
use super::limits::{require_layout, require_runnable};
use super::output::{Output, SUCCESS, note, open_device};
use super::pictures::RecordFolder;
use super::progress::{Progress, forecast_on_cpu};
use super::table::Row;
use crate::inspect::{Queue, require};
use crate::lab::bench::timeline;
use crate::lab::launch::Backend;
use crate::lab::model::forecast::Setup;
use crate::lab::workbench::require_exact;
use crate::{Layout, Result};

const MAX_RANKS: usize = 256;
/// Two warm up, and the third is measured.
const STEPS: f64 = 3.0;

#[derive(Args)]
pub(super) struct Timeline {
    /// A built-in model, a JSON manifest, a safetensors file or a model's folder
    #[arg(long)]
    model: String,
    /// Its ranks are threads that share one device
    #[arg(long, default_value = "single", value_parser = parse::<Layout>)]
    layout: Layout,
    /// Write trace.json for Perfetto, the records and a picture here
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// auto, cuda or cpu
    #[arg(long, default_value = "auto", hide_possible_values = true)]
    backend: Backend,
    #[command(flatten)]
    tensor_core: TensorCoreFlag,
    #[command(flatten)]
    step: StepFlags,
}

impl Timeline {
    pub fn run(&self, output: Output) -> Result<u8> {
        let (options, settings, layout) =
            (&[self.step.options.options()?], &self.step.settings()?, &self.layout);
        require("layout", layout, layout.world_size() <= MAX_RANKS, "one of at most 256 ranks")?;
        self.backend.require_engine()?;
        let model = &self.step.options.model(&self.model, None)?;
        require_layout(model, layout)?;
        let inputs = InputFiles::new(Some(&self.model), settings)?;
        let folder =
            self.out.as_ref().map(|out| RecordFolder::open(out, "timeline", inputs)).transpose()?;
        let (setup, output) =
            (Setup { model, layout, options, settings }, output.marked(settings)?);
        let (backend, device) = open_device(self.backend, self.tensor_core.given)?;
        require_exact(&device, &options[0].iteration, settings)?;
        if backend != Backend::Cuda {
            forecast_on_cpu(STEPS * require_runnable(setup, true)?);
        }
        if let ranks @ 2.. = layout.world_size() {
            note(format!(
                "{ranks} ranks are simulated as threads, so each waits for the others' work too"
            ));
        }

        let progress = Progress::doing("taking two steps to warm up, and one to measure");
        let (mut lines, mut rows) = (String::new(), Vec::new());
        for record in timeline::measure(&device, &self.model, setup)? {
            lines += &output.measured("timeline", &device, &record);
            for &stream in Queue::ALL {
                let spans: Vec<_> =
                    record.spans.iter().filter(|span| span.stream == stream).collect();
                let Some(last) = spans.last() else { continue };
                let busy: f64 = spans.iter().map(|span| span.end_ms - span.start_ms).sum();
                let row = Row::default()
                    .number("rank", record.rank)
                    .text("stream", stream)
                    .number("operations", spans.len())
                    .fixed("busy ms", busy, 3)
                    .fixed("ends at ms", last.end_ms, 3);
                rows.push(row);
            }
        }
        drop(progress);
        output.table(rows);
        let Some(folder) = folder else { return Ok(SUCCESS) };
        let trace = |all: &_| Ok(vec![("trace.json".into(), chrome_trace(all)?.into_bytes())]);
        folder
            .publish_with(Report::Timing, &lines, trace)
            .inspect(|_| note("trace.json opens in Perfetto"))
    }
}
