//! `orthostep bench`

mod layouts;
mod memory;
mod speed;

use clap::Subcommand;
use speed::{WorkloadFlags, time_oracle};

use crate::cli::flags::{GpuFlag, TensorCoreFlag, parse};
use crate::cli::output::{Output, SUCCESS};
use crate::lab::bench::latency;
use crate::{DType, Result};

#[derive(Subcommand)]
pub(super) enum Bench {
    /// Five steps on a batch of bf16 matrices, normalisation included. A name may be a shape, such as 16x1024x4096
    Orthogonalize(WorkloadFlags),
    /// A whole step in f32, the guard included. A name may be any model
    Step(WorkloadFlags),
    /// An offloaded step beside the link, a resident step, and reload, step and offload in turn. A name may be any model
    Offload(memory::OffloadBench),
    /// The call that registers new exchange buffers with NCCL, when none is new
    Segments(memory::Segments),
    /// The host memory that offload takes, by phase, and pinned against ordinary allocations
    Host(memory::Host),
    /// A forecast for several GPUs: the busiest rank's share timed alone, plus its traffic
    Layouts(Box<layouts::Layouts>),
    /// The host's time for the first step of 1,000 tensors, and to issue each later one
    Latency(GpuFlag),
    /// The oracle's product with each instruction set that the processor has, on one core and on all
    Oracle {
        /// f16 or bf16 [default: both]
        #[arg(value_name = "NAME", value_parser = parse::<DType>)]
        names: Vec<DType>,
        #[command(flatten)]
        tensor_core: TensorCoreFlag,
    },
}

impl Bench {
    pub fn run(&self, output: Output) -> Result<u8> {
        match self {
            Self::Orthogonalize(flags) => flags.orthogonalize(output),
            Self::Step(flags) => flags.step(output),
            Self::Offload(bench) => bench.run(output),
            Self::Segments(bench) => bench.run(output),
            Self::Host(bench) => bench.run(output),
            Self::Layouts(bench) => bench.run(output),
            Self::Latency(gpu) => {
                let record = latency::measure(&gpu.open()?)?;
                output.record(&record);
                let latency::Record { tensors, first_step_ms, issue } = record;
                output.text(format!("{tensors} tensors: {first_step_ms:.0} ms to build and take the first step, {:.3} ms to issue a later one", issue.ms));
                Ok(SUCCESS)
            }
            Self::Oracle { names, tensor_core } => time_oracle(names, tensor_core.given, output),
        }
    }
}
