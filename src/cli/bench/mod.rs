//! `orthostep bench`

mod layouts;
mod memory;

use std::time::Duration;

use clap::{Args, Subcommand};
use orthostep_oracle::tensor_core::Simd;
use serde_json::json;

use super::SUCCESS;
use super::backend::Backend;
use super::flags::{IterationFlags, KernelFlags, parse};
use super::kernels;
use super::output::{Output, note};
use crate::lab::bench::{self, Record, Workloads};
use crate::lab::{Model, forecast};
use crate::options::require;
use crate::{DType, Device, Result, Routing};

#[derive(Subcommand)]
pub(super) enum Bench {
    /// Five steps on a batch of bf16 matrices, normalisation included. A name may be a shape, such as 16x1024x4096
    Orthogonalize(OnGpu),
    /// A whole step in f32, the guard included. A name may be any model
    Step(OnGpu),
    /// An offloaded step beside the link, a resident step, and reload, step and offload in turn. A name may be any model
    Offload(memory::OffloadBench),
    /// The call that registers new exchange buffers with NCCL, when none is new
    Segments(memory::Segments),
    /// The host memory that offload takes, by phase, and pinned against ordinary allocations
    Host(memory::Host),
    /// A forecast for several GPUs: the busiest rank's share timed alone, plus its traffic
    Layouts(layouts::Layouts),
    /// The host's time for the first step of 1,000 tensors, and to issue each later one
    Latency(GpuFlag),
    /// The oracle's product, on one core and on all
    Oracle {
        /// f16 or bf16 [default: both]
        #[arg(value_name = "NAME", value_parser = parse::<DType>)]
        names: Vec<DType>,
    },
}

#[derive(Args)]
pub(super) struct OnGpu {
    /// The workloads [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    #[command(flatten)]
    gpu: GpuFlag,
    #[command(flatten)]
    iteration: IterationFlags,
    #[command(flatten)]
    kernel: KernelFlags,
}

#[derive(Args)]
pub(super) struct GpuFlag {
    /// auto or cuda: both need a GPU
    #[arg(long, default_value = "auto", value_parser = parse::<Backend>)]
    backend: Backend,
}

impl GpuFlag {
    pub fn open(&self) -> Result<Device> {
        let usable = [Backend::Auto, Backend::Cuda].contains(&self.backend);
        require("backend", self.backend, usable, "cuda for this benchmark")?;
        let (backend, reason) = Backend::Cuda.resolve()?;
        let device = backend.open(0)?;
        backend.announce(&device, &reason).map(|()| device)
    }
}

impl Bench {
    pub fn run(&self, output: Output) -> Result<u8> {
        let workloads = Workloads::get();
        match self {
            Self::Orthogonalize(flags) => {
                let load = |name: &str| {
                    let shape = workloads.batch(name)?;
                    forecast::require_host_bytes(2 * shape.iter().product::<usize>(), "")
                        .map(|()| shape)
                };
                flags.run(
                    workloads.orthogonalize.keys(),
                    load,
                    |bench, name, &shape| bench.orthogonalize(name, shape),
                    output,
                )
            }
            Self::Step(flags) => {
                let load = |name: &str| Model::load(name)?.routed(&Routing::default());
                flags.run(workloads.step.keys(), load, bench::Bench::step, output)
            }
            Self::Offload(bench) => bench.run(output),
            Self::Segments(bench) => bench.run(output),
            Self::Host(bench) => bench.run(output),
            Self::Layouts(bench) => bench.run(output),
            Self::Latency(gpu) => {
                let record = bench::latency::measure(
                    &gpu.open()?,
                    &Default::default(),
                    &Default::default(),
                )?;
                output.record(&record);
                let bench::latency::Record { tensors, first_step_ms, issue } = record;
                output.text(format!("{tensors} tensors: {first_step_ms:.0} ms to build and take the first step, {:.3} ms to issue a later one", issue.ms));
                Ok(SUCCESS)
            }
            Self::Oracle { names } => {
                oracle(if names.is_empty() { &[DType::F16, DType::Bf16] } else { names }, output)
            }
        }
    }
}

impl OnGpu {
    fn run<'a, T>(
        &self,
        all: impl Iterator<Item = &'a String>,
        load: impl Fn(&str) -> Result<T>,
        measure: impl Fn(&bench::Bench, &str, &T) -> Result<Record>,
        output: Output,
    ) -> Result<u8> {
        let names = if self.names.is_empty() { all.cloned().collect() } else { self.names.clone() };
        let workloads = names.iter().map(|name| load(name)).collect::<Result<Vec<_>>>()?;
        let options = self.iteration.options()?;
        let device = self.gpu.open()?;
        let output = output.marked(&self.kernel.settings())?;
        kernels::require_exact(&device, &options.iteration, &self.kernel.settings())?;
        let bench = bench::Bench::new(&device, options, self.kernel.settings());
        bench.missing_baseline().inspect(|error| note(format!("no baseline: {error}")));

        let mut rows = Vec::new();
        for (name, workload) in names.iter().zip(&workloads) {
            note(format!("timing {name}"));
            let record = measure(&bench, name, workload)?;
            output.measured(record.job, &device, &record);
            let ms = record.timing.ms;
            let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
            rows.push([
                name.clone(),
                format!("{ms:.3}"),
                or_dash(record.cublas_ms.map(|cublas| format!("{cublas:.3}"))),
                or_dash(record.cublas_ms.map(|cublas| format!("{:.2}", cublas / ms))),
                format!("{:.3}", record.floor_ms),
                format!("{:.2}", ms / record.floor_ms),
                format!("{:.0}", record.workspace_mib),
                record.kernels.join(", "),
            ]);
        }
        output.table(
            [
                "workload",
                ">ms",
                ">cuBLAS ms",
                ">speed-up",
                ">floor ms",
                ">over floor",
                ">workspace MiB",
                "products",
            ],
            &rows,
        );
        output.text("cuBLAS runs the standard method's products alone. The floor is worked out for an H100, not measured.");
        Ok(SUCCESS)
    }
}

fn oracle(operands: &[DType], output: Output) -> Result<u8> {
    const SIDE: usize = 512;
    let (mut rows, simd) = (Vec::new(), Simd::detect().name());
    for &operand in operands {
        require("workload", operand, operand != DType::F32, "f16 or bf16")?;
        for threads in std::collections::BTreeSet::from([1, rayon::current_num_threads()]) {
            let rate = bench::model_rate(operand, SIDE, threads, Duration::from_millis(500))?;
            let ms = 1e3 * (SIDE as f64).powi(3) / rate;
            output.measured(
                "oracle",
                &Device::cpu(),
                &json!({
                    "workload": operand, "peer": "orthostep", "ms": ms,
                    "side": SIDE, "threads": threads, "simd": simd, "multiply_adds_a_second": rate,
                }),
            );
            rows.push([
                format!("{operand}, {SIDE} cubed"),
                simd.into(),
                threads.to_string(),
                format!("{ms:.1}"),
                format!("{:.2}", rate / 1e9),
            ]);
        }
    }
    output
        .table(["product", "instructions", ">threads", ">ms", ">G multiply-adds a second"], &rows);
    Ok(SUCCESS)
}
