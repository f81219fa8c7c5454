//! `orthostep bench offload`, `segments` and `host`

use std::collections::BTreeSet;

use clap::{Args, ValueEnum};
use serde_json::json;

use super::speed::WorkloadFlags;
use crate::cli::flags::{GpuFlag, StagingFlag, parse};
use crate::cli::output::{Output, SUCCESS, note};
use crate::cli::table::{Row, mib};
use crate::lab::bench::host::{self, MemoryProfile, TensorSet};
use crate::lab::bench::{offload, segments};
use crate::lab::model::Model;
use crate::lab::workbench::require_exact;
use crate::{Offload, Result, Routing, Settings};

#[derive(Args)]
pub(in crate::cli) struct OffloadBench {
    #[command(flatten)]
    flags: WorkloadFlags,
    #[command(flatten)]
    staging: StagingFlag,
}

impl OffloadBench {
    pub fn run(&self, output: Output) -> Result<u8> {
        let WorkloadFlags { names, gpu, iteration, kernel } = &self.flags;
        let names = if names.is_empty() { &vec!["llama-1b".into()] } else { names };
        let load = |name: &String| Model::load(name)?.routed(&Routing::default());
        let models = names.iter().map(load).collect::<Result<Vec<_>>>()?;
        let settings = Settings { staging_bytes: self.staging.bytes(), ..kernel.settings() };
        let (options, device) = (iteration.options()?, gpu.open()?);
        let output = output.marked(&settings)?;
        require_exact(&device, &options.iteration, &settings)?;
        let mut rows = Vec::new();
        for (name, model) in names.iter().zip(&models) {
            note(format!("timing {name}"));
            for record in offload::measure(&device, name, model, &options, &settings)? {
                output.measured("offload", &device, &record);
                let row = Row::default()
                    .text("workload", name)
                    .text("weights", record.weights)
                    .text("offload", record.offload)
                    .mib("MiB each way", record.moved_bytes)
                    .mib("staging MiB", record.staging_bytes)
                    .fixed("ms", record.timing.ms, 1)
                    .fixed("link ms", record.link_ms, 1)
                    .fixed("resident ms", record.resident_ms, 1)
                    .fixed("over the larger", record.over_bound(), 2)
                    .fixed("in turn ms", record.in_turn_ms, 1);
                rows.push(row);
            }
        }
        output.table(rows);
        Ok(SUCCESS)
    }
}

#[derive(Args)]
pub(in crate::cli) struct Segments {
    /// The numbers of segments in the pool
    #[arg(long, value_name = "N,N", value_delimiter = ',', default_value = "10,50,100,200,500,1000", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    count: Vec<u32>,
    /// The size of each
    #[arg(long, value_name = "MIB", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    size_mib: u32,
    /// The calls in each timing
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..))]
    iterations: u32,
    #[command(flatten)]
    gpu: GpuFlag,
}

impl Segments {
    pub fn run(&self, output: Output) -> Result<u8> {
        let counts: BTreeSet<_> = self.count.iter().map(|&count| count as usize).collect();
        let (device, bytes) = (self.gpu.open()?, (self.size_mib as usize) << 20);
        let records = segments::measure(&device, &counts, bytes, self.iterations as usize)?;
        output.table(records.iter().map(|record| {
            output.measured("segments", &device, record);
            Row::default()
                .number("segments", record.segments)
                .fixed("cursor ns", record.cursor_ns, 1)
                .fixed("snapshot ns", record.snapshot_ns, 1)
                .text("registration", record.registration)
        }));
        Ok(SUCCESS)
    }
}

#[derive(Args)]
pub(in crate::cli) struct Host {
    /// matrices or matrices+vectors [default: both]
    #[arg(value_name = "NAME", hide_possible_values = true)]
    names: Vec<TensorSet>,
    /// Runs one side of the test in this process, and prints its phases
    #[arg(long, hide = true, requires = "names", value_parser = parse::<Offload>)]
    alone: Option<Offload>,
    #[command(flatten)]
    gpu: GpuFlag,
}

impl Host {
    pub fn run(&self, output: Output) -> Result<u8> {
        let device = self.gpu.open()?;
        let sets = if self.names.is_empty() { TensorSet::value_variants() } else { &self.names };
        if let Some(offload) = self.alone {
            output.record(&host::phases(&device, sets[0], offload)?);
            return Ok(SUCCESS);
        }

        for &set in sets {
            let without = MemoryProfile::in_new_process(set, Offload::None)?;
            let with = MemoryProfile::in_new_process(set, Offload::State)?;
            let ratio = with.overhead_ratio(&without);
            let (mut phases, mut rows) = (Vec::new(), Vec::new());
            let pairs = without.resident_bytes.iter().zip(&with.resident_bytes);
            for ((phase, resident), (_, offloaded)) in pairs {
                phases.push(json!({"phase": phase, "resident_bytes": resident, "offloaded_bytes": offloaded}));
                let row = Row::default().text("after", phase).mib("resident MiB", *resident);
                rows.push(row.mib("with offload", *offloaded));
            }
            let (ranks, pinned) = (host::RANKS, with.pinned_bytes);
            let record = json!({"workload": set.to_string(), "ranks": ranks, "simulated": true, "pinned_bytes": pinned, "ratio": ratio, "phases": phases});
            output.measured("host", &device, &record);
            output.text(format!("{set}, on {ranks} ranks simulated as threads:"));
            output.table(rows);
            let pinned = mib(pinned);
            output.text(format!("Offload adds {ratio:.3} times the {pinned} MiB that it pins.\n"));
        }

        output.table(host::pinning(&device)?.iter().map(|cost| {
            output.measured("pinning", &device, cost);
            Row::default()
                .mib("MiB asked for", cost.bytes)
                .mib("resident, pinned", cost.pinned_resident_bytes)
                .mib("resident, ordinary", cost.ordinary_resident_bytes)
                .fixed("ms, pinned", cost.pinned_ms, 1)
                .fixed("ms, ordinary", cost.ordinary_ms, 1)
        }));
        Ok(SUCCESS)
    }
}
