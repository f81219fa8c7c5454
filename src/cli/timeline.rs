//! `orthostep timeline`

use std::path::PathBuf;

use clap::Args;
use orthostep_reports::{Report, chrome_trace};

use super::backend::Backend;
use super::flags::{OptionFlags, PipelineFlags, parse};
use super::output::{Output, note};
use super::{SUCCESS, report};
use crate::lab::forecast::{self, Setup};
use crate::lab::{Model, Queue, files, timeline};
use crate::options::require;
use crate::{Layout, Result};

const MAX_RANKS: usize = 256;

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
    #[arg(long, default_value = "auto", value_parser = parse::<Backend>)]
    backend: Backend,
    #[command(flatten)]
    options: OptionFlags,
    #[command(flatten)]
    pipeline: PipelineFlags,
}

impl Timeline {
    pub fn run(&self, output: Output) -> Result<u8> {
        let (options, settings, layout) =
            (&[self.options.options()?], &self.pipeline.settings()?, &self.layout);
        require("layout", layout, layout.world_size() <= MAX_RANKS, "one of at most 256 ranks")?;
        require("backend", self.backend, self.backend != Backend::Oracle, "auto, cuda or cpu")?;
        let model = &Model::load(&self.model)?.routed(&self.options.routing())?;
        let (setup, output, (backend, reason)) = (
            Setup { model, layout, options, settings },
            output.marked(settings)?,
            self.backend.resolve()?,
        );
        if backend != Backend::Cuda {
            forecast::require_host_bytes(forecast::host_bytes(model, &setup.totals()?, true), "")?;
        }
        let device = backend.open(0)?;
        backend.announce(&device, &reason)?;
        if layout.world_size() > 1 {
            note(format!(
                "{} ranks are simulated as threads, so each waits for the others' work too",
                layout.world_size()
            ));
        }

        let (mut lines, mut rows) = (String::new(), Vec::new());
        for record in timeline::measure(&device, &self.model, setup)? {
            lines += &output.measured("timeline", &device, &record);
            for &stream in Queue::ALL {
                let spans: Vec<_> =
                    record.spans.iter().filter(|span| span.stream == stream).collect();
                let busy: f64 = spans.iter().map(|span| span.end_ms - span.start_ms).sum();
                let row = |last: &&timeline::Span| {
                    [
                        record.rank.to_string(),
                        stream.to_string(),
                        spans.len().to_string(),
                        format!("{busy:.3}"),
                        format!("{:.3}", last.end_ms),
                    ]
                };
                rows.extend(spans.last().map(row));
            }
        }
        output.table([">rank", "stream", ">operations", ">busy ms", ">ends at ms"], &rows);
        if let Some(folder) = &self.out {
            report::publish(Report::Timing, &lines, folder)?;
            let path = folder.join("trace.json");
            files::write_bytes(
                &path,
                chrome_trace(&report::parsed(&lines)?).map_err(report::failed)?.as_bytes(),
            )?;
            note(format!("wrote {}, which opens in Perfetto", path.display()));
        }
        Ok(SUCCESS)
    }
}
