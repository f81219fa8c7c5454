//! `orthostep bench layouts`

use clap::Args;

use crate::cli::flags::{GpuFlag, KernelFlags, OptionFlags, parse};
use crate::cli::output::{Output, SUCCESS, note};
use crate::cli::table::Row;
use crate::inspect::require;
use crate::lab::bench::layouts;
use crate::lab::model::forecast::Setup;
use crate::lab::workbench::require_exact;
use crate::{Layout, Mode, Result, Settings};

#[derive(Args)]
pub(in crate::cli) struct Layouts {
    /// A built-in model, a JSON manifest, a safetensors file or a model's folder
    #[arg(long, default_value = "llama-1b")]
    model: String,
    /// Each is timed as a pipeline, and as the all-gather baseline
    #[arg(long, value_name = "A,B", value_delimiter = ',', default_value = "single,fsdp2,fsdp8,hsdp2x4,dp8", value_parser = parse::<Layout>)]
    layouts: Vec<Layout>,
    /// Each way, for one GPU. The default is what NVLink is rated at on an H100
    #[arg(long, value_name = "GB/S", default_value_t = 450.0)]
    link_gb_s: f64,
    #[command(flatten)]
    gpu: GpuFlag,
    #[command(flatten)]
    options: OptionFlags,
    #[command(flatten)]
    kernel: KernelFlags,
}

impl Layouts {
    pub fn run(&self, output: Output) -> Result<u8> {
        let link = self.link_gb_s;
        require("--link-gb-s", link, (1e-3..=1e6).contains(&link), "from 0.001 to 1e6")?;
        let (model, options) =
            (&self.options.model(&self.model, None)?, &[self.options.options()?]);
        self.layouts.iter().try_for_each(|layout| model.check_layout(layout))?;
        let (device, output) = (self.gpu.open()?, output.marked(&self.kernel.settings())?);
        require_exact(&device, &options[0].iteration, &self.kernel.settings())?;
        let mut rows = Vec::new();
        for layout in &self.layouts {
            for mode in [Mode::Pipeline, Mode::AllGather].into_iter().take(layout.stage_size()) {
                note(format!("timing {layout}, {mode}"));
                let settings = &Settings { mode, ..self.kernel.settings() };
                let setup = Setup { model, layout, options, settings };
                let record = layouts::measure(&device, &self.model, setup, link)?;
                output.measured("layout", &device, &record);
                let row = Row::default()
                    .text("layout", layout)
                    .text("mode", mode)
                    .fixed("measured ms", record.compute_ms, 2)
                    .fixed("traffic ms", record.traffic_ms, 2)
                    .fixed("forecast ms", record.ms, 2)
                    .mib("peak MiB", record.peak_bytes);
                rows.push(row);
            }
        }
        output.table(rows);
        output.text(format!("The busiest rank is timed alone. Its traffic is added at {link} GB/s, as if none of it overlapped."));
        Ok(SUCCESS)
    }
}
