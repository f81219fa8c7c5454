//! `orthostep report memory`

use std::path::PathBuf;

use clap::Args;
use orthostep_reports::{Report, draw};
use serde_json::{Value, json};

use super::{announce, publish, read};
use crate::cli::backend::Backend;
use crate::cli::flags::{OptionFlags, PipelineFlags, parse};
use crate::cli::output::{Output, note};
use crate::lab::forecast::{H100_MULTIPROCESSORS, Setup, Totals};
use crate::lab::{Model, Rig};
use crate::options::require;
use crate::{DType, Device, Error, Layout, Offload, Result, Settings};

/// What the driver reports of an H100 80GB.
const H100_GIB: f64 = 79.18;
/// The ranks of each layout that are measured.
const MEASURED_RANKS: usize = 8;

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
    #[arg(long, value_name = "GIB", default_value_t = H100_GIB)]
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
    options: OptionFlags,
    #[command(flatten)]
    pipeline: PipelineFlags,
}

impl Memory {
    pub fn run(&self, output: Output) -> Result<()> {
        let Some(name) = &self.model else {
            return announce(draw(Report::Memory, &read(&self.records)?, &self.out));
        };
        let bytes = |name: &str, gib: f64, least: f64| {
            require(name, gib, (least..=1e6).contains(&gib), &format!("from {least} to 1e6 GiB"))
                .map(|()| (gib * f64::from(1 << 30)) as u64)
        };
        let (options, settings) = (&[self.options.options()?], self.pipeline.settings()?);
        let mut model = Model::load(name)?.routed(&self.options.routing())?;
        if let Some(dtype) = self.weight_type {
            require("weight type", dtype, dtype != DType::F16, "f32 or bf16")?;
            model = model.with_type(dtype);
        }
        let has = |dtype| model.tensors.iter().any(|entry| entry.dtype == dtype);
        let masters = options[0].master_weights && has(DType::Bf16);
        let types: Vec<&str> = DType::ALL
            .iter()
            .filter(|&&dtype| has(dtype))
            .map(|dtype| dtype.name())
            .chain(masters.then_some("masters"))
            .collect();
        let common = json!({
            "workload": name,
            "weights": types.join("+"),
            "momentum": options[0].momentum_type,
            "ranks_a_host": self.ranks_a_host,
            "device_capacity_bytes": bytes("device capacity", self.device_gib, 0.001)?,
            "host_capacity_bytes": self.host_gib.map(|gib| bytes("host capacity", gib, 0.001)).transpose()?,
            "other_device_bytes": bytes("other device memory", self.other_device_gib, 0.0)?,
            "other_host_bytes": bytes("other host memory", self.other_host_gib, 0.0)?,
        });
        let device = if self.measure { Backend::Cuda.resolve()?.0.open(0)? } else { Device::cpu() };
        let (output, mut lines) = (output.marked(&settings)?, String::new());

        for layout in &self.layouts(&model)? {
            // Without master weights, `all` is `state`.
            for &offload in &Offload::ALL[..if masters { 3 } else { 2 }] {
                let setup = Setup {
                    model: &model,
                    layout,
                    options,
                    settings: &Settings { offload, ..settings.clone() },
                };
                let totals = if self.measure {
                    setup.totals_on(&device, None)
                } else {
                    setup.totals_on_hopper(H100_MULTIPROCESSORS)
                }?;
                let ranks = totals
                    .iter()
                    .map(|rank| self.rank(&device, setup, rank))
                    .collect::<Result<Vec<_>>>()?;
                let mut record = common.clone();
                [record["layout"], record["offload"], record["ranks"]] =
                    [json!(layout.to_string()), json!(offload), json!(ranks)];
                record["simulated"] = json!(self.measure && layout.world_size() > 1);
                lines += &output.measured("memory", &device, &record);
            }
        }
        publish(Report::Memory, &lines, &self.out)
    }

    fn layouts(&self, model: &Model) -> Result<Vec<Layout>> {
        if !self.layouts.is_empty() {
            return Ok(self.layouts.clone());
        }
        let experts =
            if model.tensors.iter().any(|entry| entry.route.is_stack()) { "_ep8" } else { "" };
        [
            "single".into(),
            format!("fsdp8{experts}"),
            format!("hsdp2x8{experts}"),
            format!("fsdp32{experts}"),
        ]
        .iter()
        .map(|name: &String| name.parse())
        .collect()
    }

    fn rank(&self, device: &Device, setup: Setup, totals: &Totals) -> Result<Value> {
        let Totals { rank, weight_bytes, ledger, .. } = *totals;
        let mut record = json!({"rank": rank, "weight_bytes": weight_bytes, "gradient_bytes": weight_bytes, "forecast": ledger});
        if self.measure && rank < MEASURED_RANKS {
            match Rig::new(device, setup.model, setup.layout, rank)
                .and_then(|rig| rig.memory(&setup.options[0], setup.settings))
            {
                Ok((ledger, driver_bytes)) => {
                    [record["measured"], record["driver_bytes"]] =
                        [json!(ledger), json!(driver_bytes)]
                }
                Err(error @ Error::OutOfMemory { .. }) => {
                    note(format!("rank {rank} of {} is not measured: {error}", setup.layout))
                }
                Err(error) => return Err(error),
            }
        }
        Ok(record)
    }
}
