//! `orthostep report memory`

use std::path::PathBuf;

use clap::Args;
use orthostep_reports::Report;
use serde_json::json;

use crate::cli::flags::{StepFlags, parse};
use crate::cli::input_files::InputFiles;
use crate::cli::output::{Output, note};
use crate::cli::pictures::{RecordFolder, redraw};
use crate::cli::progress::Progress;
use crate::inspect::require;
use crate::lab::bench::memory::{default_layouts, rank_memory};
use crate::lab::bench::records;
use crate::lab::launch::Backend;
use crate::lab::model::forecast::Setup;
use crate::lab::model::h100;
use crate::{DType, Device, Layout, Offload, Result, Settings};

#[derive(Args)]
pub(in crate::cli) struct Memory {
    /// Files of JSON lines, or folders of .jsonl files, to draw in place of a forecast
    #[arg(value_name = "RECORDS", required_unless_present = "model", conflicts_with = "model")]
    records: Vec<PathBuf>,
    /// A built-in model, a JSON manifest, a safetensors file or a model's folder (headers only)
    #[arg(long)]
    model: Option<String>,
    /// Where the pictures go, with any records that were made for them
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Each is shown under each offload mode [default: single, fsdp8, hsdp2x8 and fsdp32, with ep8 if there are experts]
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = parse::<Layout>)]
    layouts: Vec<Layout>,
    /// f32 or bf16, in place of the model's own types. Gradients have the same
    #[arg(long, value_name = "TYPE", value_parser = parse::<DType>)]
    weight_type: Option<DType>,
    /// Ranks fill hosts in order
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..))]
    ranks_a_host: u32,
    /// The card's capacity
    #[arg(long, value_name = "GIB", default_value_t = h100::MEMORY_GIB)]
    device_gib: f64,
    /// A host's capacity
    #[arg(long, value_name = "GIB")]
    host_gib: Option<f64>,
    /// What else is on each card, such as activations
    #[arg(long, value_name = "GIB", default_value_t = 0.0)]
    other_device_gib: f64,
    /// What else is on each host
    #[arg(long, value_name = "GIB", default_value_t = 0.0)]
    other_host_gib: f64,
    /// Also build the first 8 ranks of each layout on the GPU, one at a time, and read the ledger and the driver's count
    #[arg(long, requires = "model")]
    measure: bool,
    #[command(flatten)]
    step: StepFlags,
}

impl Memory {
    pub fn run(&self, output: Output) -> Result<u8> {
        let Some(name) = &self.model else {
            return redraw(
                &[Report::Memory],
                &records::read(&self.records)?,
                &self.records,
                &self.out,
            );
        };
        let bytes = |name: &str, gib: f64, least: f64| {
            require(name, gib, (least..=1e6).contains(&gib), &format!("from {least} to 1e6 GiB"))
                .map(|()| (gib * f64::from(1 << 30)) as u64)
        };
        let (options, settings) = (&[self.step.options.options()?], self.step.settings()?);
        let model = &self.step.options.model(name, self.weight_type)?;
        let has = |dtype| model.tensors.iter().any(|entry| entry.dtype == dtype);
        let masters = options[0].master_weights && has(DType::Bf16);
        let types = DType::ALL.iter().filter(|&&dtype| has(dtype)).map(|dtype| dtype.name());
        let types: Vec<&str> = types.chain(masters.then_some("masters")).collect();
        let common = json!({
            "workload": name,
            "weights": types.join("+"),
            "momentum": options[0].momentum_type,
            "ranks_a_host": self.ranks_a_host,
            "device_capacity_bytes": bytes("--device-gib", self.device_gib, 0.001)?,
            "host_capacity_bytes": self.host_gib.map(|gib| bytes("--host-gib", gib, 0.001)).transpose()?,
            "other_device_bytes": bytes("--other-device-gib", self.other_device_gib, 0.0)?,
            "other_host_bytes": bytes("--other-host-gib", self.other_host_gib, 0.0)?,
        });
        let layouts =
            if self.layouts.is_empty() { &default_layouts(model)? } else { &self.layouts };
        layouts.iter().try_for_each(|layout| model.check_layout(layout))?;
        let folder =
            RecordFolder::open(&self.out, "memory", InputFiles::new(Some(name), &settings)?)?;
        let device =
            if self.measure { Backend::Cuda.resolve()?.0.open(0, None)? } else { Device::cpu() };
        let (output, mut lines) = (output.marked(&settings)?, String::new());

        let progress = Progress::counting("layouts", layouts.len());
        for layout in layouts {
            progress.bar.set_message(layout.to_string());
            // Without master weights, `all` is `state`.
            for &offload in &Offload::ALL[..if masters { 3 } else { 2 }] {
                let settings = &Settings { offload, ..settings.clone() };
                let setup = Setup { model, layout, options, settings };
                let too_large =
                    |rank, error| note(format!("rank {rank} of {layout} is not measured: {error}"));
                let ranks = rank_memory(setup, self.measure.then_some(&device), too_large)?;
                let mut record = common.clone();
                [record["layout"], record["offload"], record["ranks"]] =
                    [json!(layout.to_string()), json!(offload), json!(ranks)];
                record["simulated"] = json!(self.measure && layout.world_size() > 1);
                lines += &output.measured("memory", &device, &record);
            }
            progress.bar.inc(1);
        }
        folder.publish(Report::Memory, &lines)
    }
}
