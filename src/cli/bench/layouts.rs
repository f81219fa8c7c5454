//! `orthostep bench layouts`

use clap::Args;

use super::GpuFlag;
use crate::cli::SUCCESS;
use crate::cli::flags::{KernelFlags, OptionFlags, parse};
use crate::cli::output::{Output, mib, note};
use crate::lab::Model;
use crate::lab::bench::layouts;
use crate::lab::forecast::Setup;
use crate::options::require;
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
        require("link speed", link, (1e-3..=1e6).contains(&link), "from 0.001 to 1e6")?;
        let (model, options) = (
            &Model::load(&self.model)?.routed(&self.options.routing())?,
            &[self.options.options()?],
        );
        let (device, output, mut rows) =
            (self.gpu.open()?, output.marked(&self.kernel.settings())?, Vec::new());
        for layout in &self.layouts {
            for mode in [Mode::Pipeline, Mode::AllGather].into_iter().take(layout.stage_size()) {
                note(format!("timing {layout}, {mode}"));
                let settings = &Settings { mode, ..self.kernel.settings() };
                let record = layouts::measure(
                    &device,
                    &self.model,
                    Setup { model, layout, options, settings },
                    link,
                )?;
                output.measured("layout", &device, &record);
                let [compute, traffic, ms] =
                    [record.compute_ms, record.traffic_ms, record.ms].map(|ms| format!("{ms:.2}"));
                rows.push([
                    record.layout,
                    mode.to_string(),
                    compute,
                    traffic,
                    ms,
                    mib(record.peak_bytes),
                ]);
            }
        }
        output.table(
            ["layout", "mode", ">measured ms", ">traffic ms", ">forecast ms", ">peak MiB"],
            &rows,
        );
        output.text(format!("The busiest rank is timed alone. Its traffic is added at {link} GB/s, as if none of it overlapped."));
        Ok(SUCCESS)
    }
}
