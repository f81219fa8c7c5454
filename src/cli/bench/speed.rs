//! `orthostep bench orthogonalize`, `step` and `oracle`

use std::collections::BTreeSet;

use clap::Args;
use itertools::Itertools;
use orthostep_oracle::tensor_core::Simd;

use crate::cli::flags::{GpuFlag, IterationFlags, KernelFlags};
use crate::cli::output::{Output, SUCCESS, note};
use crate::cli::table::Row;
use crate::lab::bench::oracle_rate;
use crate::lab::bench::speed::{SpeedBench, SpeedRecord};
use crate::lab::launch::Backend;
use crate::lab::model::{Model, Workloads, forecast};
use crate::lab::workbench::require_exact;
use crate::{DType, Result, Routing, TensorCore};

#[derive(Args)]
pub(in crate::cli) struct WorkloadFlags {
    /// The workloads [default: all]
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    #[command(flatten)]
    pub gpu: GpuFlag,
    #[command(flatten)]
    pub iteration: IterationFlags,
    #[command(flatten)]
    pub kernel: KernelFlags,
}

impl WorkloadFlags {
    pub fn orthogonalize(&self, output: Output) -> Result<u8> {
        let load = |name: &str| {
            let shape = Workloads::get().batch(name)?;
            forecast::require_host_bytes(2 * shape.iter().product::<usize>(), "").map(|()| shape)
        };
        let measure = |bench: &SpeedBench, name: &str, &shape: &_| bench.orthogonalize(name, shape);
        self.run("orthogonalize", Workloads::get().orthogonalize.keys(), load, measure, output)
    }

    pub fn step(&self, output: Output) -> Result<u8> {
        let load = |name: &str| Model::load(name)?.routed(&Routing::default());
        self.run("step", Workloads::get().step.keys(), load, SpeedBench::step, output)
    }

    fn run<'a, T>(
        &self,
        job: &str,
        all: impl Iterator<Item = &'a String>,
        load: impl Fn(&str) -> Result<T>,
        measure: impl Fn(&SpeedBench, &str, &T) -> Result<SpeedRecord>,
        output: Output,
    ) -> Result<u8> {
        let names = if self.names.is_empty() { all.cloned().collect() } else { self.names.clone() };
        let workloads = names.iter().map(|name| load(name)).collect::<Result<Vec<_>>>()?;
        let (options, settings) = (self.iteration.options()?, self.kernel.settings());
        let (device, output) = (self.gpu.open()?, output.marked(&settings)?);
        require_exact(&device, &options.iteration, &settings)?;
        let bench = SpeedBench::new(&device, options, settings);
        bench.missing_baseline().inspect(|error| note(format!("no baseline: {error}")));

        let mut rows = Vec::new();
        for (name, workload) in names.iter().zip(&workloads) {
            note(format!("timing {name}"));
            let record = measure(&bench, name, workload)?;
            output.measured(job, &device, &record);
            let row = Row::default()
                .text("workload", name)
                .fixed("ms", record.timing.ms, 3)
                .fixed("cuBLAS ms", record.cublas_ms, 3)
                .fixed("speed-up", record.cublas_ms.map(|cublas| cublas / record.timing.ms), 2)
                .fixed("floor ms", record.floor_ms, 3)
                .fixed("over floor", record.timing.ms / record.floor_ms, 2)
                .fixed("workspace MiB", record.workspace_mib, 0)
                .text("products", record.kernels.join(", "));
            rows.push(row);
        }
        output.table(rows);
        output.text("cuBLAS runs the standard method's products alone. The floor is worked out for an H100, not measured.");
        Ok(SUCCESS)
    }
}

pub(super) fn time_oracle(
    operands: &[DType],
    tensor_core: Option<TensorCore>,
    output: Output,
) -> Result<u8> {
    let device = Backend::Cpu.open(0, tensor_core)?;
    let mut rows = Vec::new();
    for &operand in if operands.is_empty() { &[DType::F16, DType::Bf16] } else { operands } {
        let threads = BTreeSet::from([1, rayon::current_num_threads()]);
        for (threads, simd) in
            threads.into_iter().cartesian_product(Simd::supported().collect_vec())
        {
            let record = oracle_rate::measure(operand, device.emulated, simd, threads)?;
            output.measured("oracle", &device, &record);
            let row = Row::default()
                .text("product", format!("{operand}, {} cubed", record.side))
                .text("instructions", record.simd)
                .text("default", if record.default { "yes" } else { "no" })
                .number("threads", threads)
                .fixed("ms", record.ms, 1)
                .fixed("G multiply-adds a second", record.multiply_adds_a_second / 1e9, 2);
            rows.push(row);
        }
    }
    output.table(rows);
    Ok(SUCCESS)
}
