//! `orthostep bench offload`, `segments` and `host`

use std::collections::BTreeSet;
use std::process::{Command, Stdio};

use clap::Args;
use serde_json::json;

use super::{GpuFlag, OnGpu};
use crate::cli::SUCCESS;
use crate::cli::flags::{StagingFlag, parse};
use crate::cli::output::{Output, mib, note};
use crate::lab::Model;
use crate::lab::bench::host::{self, Form, Phases};
use crate::lab::bench::{offload, segments};
use crate::{Error, Offload, Result, Routing, Settings};

#[derive(Args)]
pub(in crate::cli) struct OffloadBench {
    #[command(flatten)]
    flags: OnGpu,
    #[command(flatten)]
    staging: StagingFlag,
}

impl OffloadBench {
    pub fn run(&self, output: Output) -> Result<u8> {
        let OnGpu { names, gpu, iteration, kernel } = &self.flags;
        let names = if names.is_empty() { &vec!["llama-1b".into()] } else { names };
        let load = |name: &String| Model::load(name)?.routed(&Routing::default());
        let (models, options) =
            (names.iter().map(load).collect::<Result<Vec<_>>>()?, iteration.options()?);
        let (settings, device) =
            (Settings { staging_bytes: self.staging.bytes(), ..kernel.settings() }, gpu.open()?);
        let output = output.marked(&settings)?;
        crate::cli::kernels::require_exact(&device, &options.iteration, &settings)?;
        let mut rows = Vec::new();
        for (name, model) in names.iter().zip(&models) {
            note(format!("timing {name}"));
            for record in offload::measure(&device, name, model, &options, &settings)? {
                output.measured("offload", &device, &record);
                let times =
                    [record.timing.ms, record.link_ms, record.resident_ms, record.in_turn_ms];
                let [ms, link, resident, in_turn] = times.map(|ms| format!("{ms:.1}"));
                let [moved, staging] = [record.moved_bytes, record.staging_bytes].map(mib);
                let (weights, mode, ratio) =
                    (record.weights.into(), record.offload.to_string(), record.over_bound());
                rows.push([
                    name.clone(),
                    weights,
                    mode,
                    moved,
                    staging,
                    ms,
                    link,
                    resident,
                    format!("{ratio:.2}"),
                    in_turn,
                ]);
            }
        }
        let headings = [
            "workload",
            "weights",
            "offload",
            ">MiB each way",
            ">staging MiB",
            ">ms",
            ">link ms",
            ">resident ms",
            ">over the larger",
            ">in turn ms",
        ];
        output.table(headings, &rows);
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
        let counts =
            Vec::from_iter(self.count.iter().map(|&count| count as usize).collect::<BTreeSet<_>>());
        let device = self.gpu.open()?;
        let records = segments::measure(
            &device,
            &counts,
            (self.size_mib as usize) << 20,
            self.iterations as usize,
        )?;
        let row = |record: &segments::Record| {
            output.measured("segments", &device, record);
            let [cursor, snapshot] =
                [record.cursor_ns, record.snapshot_ns].map(|ns| format!("{ns:.1}"));
            [record.segments.to_string(), cursor, snapshot, record.registration.to_string()]
        };
        output.table(
            [">segments", ">cursor ns", ">snapshot ns", "registration"],
            &records.iter().map(row).collect::<Vec<_>>(),
        );
        Ok(SUCCESS)
    }
}

#[derive(Args)]
pub(in crate::cli) struct Host {
    /// matrices or matrices+vectors [default: both]
    #[arg(value_name = "NAME", value_parser = parse::<Form>)]
    names: Vec<Form>,
    /// Runs one side of the test in this process, and prints its phases
    #[arg(long, hide = true, requires = "names", value_parser = parse::<Offload>)]
    alone: Option<Offload>,
    #[command(flatten)]
    gpu: GpuFlag,
}

impl Host {
    pub fn run(&self, output: Output) -> Result<u8> {
        let (device, forms) =
            (self.gpu.open()?, if self.names.is_empty() { Form::ALL } else { &self.names });
        if let Some(offload) = self.alone {
            output.record(&host::phases(&device, forms[0], offload)?);
            return Ok(SUCCESS);
        }

        for &form in forms {
            let (without, with) =
                (in_new_process(form, Offload::None)?, in_new_process(form, Offload::State)?);
            let ratio = (with.growth_bytes() - without.growth_bytes()) / with.pinned_bytes as f64;
            let (mut phases, mut rows) = (Vec::new(), Vec::new());
            for ((phase, resident), (_, offloaded)) in
                without.resident_bytes.iter().zip(&with.resident_bytes)
            {
                phases.push(json!({"phase": phase, "resident_bytes": resident, "offloaded_bytes": offloaded}));
                rows.push([phase.clone(), mib(*resident), mib(*offloaded)]);
            }
            let (ranks, pinned) = (host::RANKS, with.pinned_bytes);
            let record = json!({"workload": form, "ranks": ranks, "simulated": true, "pinned_bytes": pinned, "ratio": ratio, "phases": phases});
            output.measured("host", &device, &record);
            output.text(format!("{form}, on {ranks} ranks simulated as threads:"));
            output.table(["after", ">resident MiB", ">with offload"], &rows);
            output.text(format!(
                "Offload adds {ratio:.3} times the {} MiB that it pins.\n",
                mib(pinned)
            ));
        }

        let row = |cost: &host::Pinning| {
            output.measured("pinning", &device, cost);
            let [asked, pinned, ordinary] =
                [cost.bytes, cost.pinned_resident_bytes, cost.ordinary_resident_bytes].map(mib);
            [
                asked,
                pinned,
                ordinary,
                format!("{:.1}", cost.pinned_ms),
                format!("{:.1}", cost.ordinary_ms),
            ]
        };
        let headings = [
            ">MiB asked for",
            ">resident, pinned",
            ">resident, ordinary",
            ">ms, pinned",
            ">ms, ordinary",
        ];
        output.table(headings, &host::pinning(&device)?.iter().map(row).collect::<Vec<_>>());
        Ok(SUCCESS)
    }
}

/// A process that has freed memory may keep it, so each side starts afresh.
fn in_new_process(form: Form, offload: Offload) -> Result<Phases> {
    let failed =
        |reason: &dyn ToString| Error::driver("the host-cost test's process", reason.to_string());
    let arguments = ["bench", "host", form.name(), "--json", "--alone", offload.name()];
    let run =
        || Command::new(std::env::current_exe()?).args(arguments).stdin(Stdio::null()).output();
    let finished = run().map_err(|error| failed(&error))?;
    serde_json::from_slice(&finished.stdout)
        .map_err(|_| failed(&String::from_utf8_lossy(&finished.stderr)))
}
