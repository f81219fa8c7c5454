//! Benchmarks of the shipped code, each beside a cuBLAS baseline and a floor.

mod cublas;
pub mod host;
pub mod latency;
pub mod layouts;
pub mod offload;
pub mod segments;
mod timing;
mod workloads;

use std::hint::black_box;
use std::time::{Duration, Instant};

use cublas::Baseline;
use ndarray::Array2;
use orthostep_oracle::Format;
use orthostep_oracle::tensor_core::{Part, product};
use serde::Serialize;
pub use timing::Timing;
pub(crate) use timing::{time, time_for};
pub use workloads::Workloads;

use super::{Array, Model, Rig};
use crate::{DType, Device, Error, Options, Orthogonalizer, Result, Settings, Tensor};

/// An H100's f16 rate when it is held for seconds, and its memory's bandwidth.
const H100_FLOPS_A_SECOND: f64 = 658e12;
pub(super) const H100_BYTES_A_SECOND: f64 = 3.02e12;

/// A batch: matrices, rows, columns.
pub type Shape = [usize; 3];

#[derive(Serialize)]
pub struct Record {
    #[serde(skip)]
    pub job: &'static str,
    pub workload: String,
    pub peer: &'static str,
    #[serde(flatten)]
    pub timing: Timing,
    pub workspace_mib: f64,
    /// `None` without cuBLAS.
    pub cublas_ms: Option<f64>,
    pub floor_ms: f64,
    pub kernels: Vec<String>,
}

pub struct Bench {
    device: Device,
    options: Options,
    settings: Settings,
    baseline: Result<Baseline>,
}

impl Bench {
    pub fn new(device: &Device, options: Options, settings: Settings) -> Self {
        Self { device: device.clone(), options, settings, baseline: Baseline::new(device) }
    }

    /// Why there is no baseline, if there is none.
    pub fn missing_baseline(&self) -> Option<&Error> {
        self.baseline.as_ref().err()
    }

    /// bf16 in and the operand type out, normalisation included.
    pub fn orthogonalize(&self, workload: &str, shape: Shape) -> Result<Record> {
        let (timing, workspace_bytes, kernels) = {
            let input = Array::noise(DType::Bf16, &shape, 0, 1.0).upload(&self.device)?;
            let output = Tensor::zeros(&self.device, self.options.iteration.operand, &shape)?;
            let mut orthogonalizer = Orthogonalizer::new(
                &self.device,
                self.options.iteration.clone(),
                self.settings.clone(),
            )?;
            let timing = time(&self.device, || orthogonalizer.run(&input, &output))?;
            (timing, orthogonalizer.workspace_bytes(), orthogonalizer.product_kernels())
        };
        self.record("orthogonalize", workload, &[shape], timing, workspace_bytes, kernels)
    }

    /// f32 weights and gradients, the guard included.
    pub fn step(&self, workload: &str, model: &Model) -> Result<Record> {
        let (timing, workspace_bytes, kernels) = {
            let rig = Rig::whole(&self.device, &model.with_type(DType::F32))?;
            let mut optimizer = rig.optimizer(&self.options, &self.settings)?;
            let timing = time(&self.device, || rig.step(&mut optimizer))?;
            (timing, optimizer.ledger().workspace_bytes(), optimizer.product_kernels())
        };

        let mut batches: Vec<Shape> = Vec::new();
        for entry in &model.tensors {
            for matrix in entry.route.matrices(&entry.name, &entry.shape)? {
                match batches.iter_mut().find(|batch| batch[1..] == [matrix.rows, matrix.columns]) {
                    Some(batch) => batch[0] += 1,
                    None => batches.push([1, matrix.rows, matrix.columns]),
                }
            }
        }
        self.record("step", workload, &batches, timing, workspace_bytes, kernels)
    }

    fn record(
        &self,
        job: &'static str,
        workload: &str,
        batches: &[Shape],
        timing: Timing,
        workspace_bytes: usize,
        kernels: Vec<String>,
    ) -> Result<Record> {
        let cublas_ms = self
            .baseline
            .as_ref()
            .ok()
            .map(|baseline| baseline.milliseconds(batches))
            .transpose()?;
        // Orthogonalising reads and writes 16 bits. A step reads three f32 and writes two.
        let floor_ms = floor_ms(batches, if job == "step" { 20.0 } else { 4.0 });
        let workspace_mib = workspace_bytes as f64 / f64::from(1 << 20);
        Ok(Record {
            job,
            workload: workload.into(),
            peer: "orthostep",
            timing,
            workspace_mib,
            cublas_ms,
            floor_ms,
            kernels,
        })
    }
}

/// The larger of the Gram method's five steps at an H100's rate, and the fewest bytes at its bandwidth.
pub(super) fn floor_ms(batches: &[Shape], bytes_an_element: f64) -> f64 {
    let (mut flops, mut elements) = (0.0, 0.0);
    for [count, rows, columns] in batches.iter().map(|batch| batch.map(|size| size as f64)) {
        let (short, long) = (rows.min(columns), rows.max(columns));
        flops += count * short * short * (6.0 * long + 14.0 * short);
        elements += count * rows * columns;
    }
    1e3 * (flops / H100_FLOPS_A_SECOND).max(elements * bytes_an_element / H100_BYTES_A_SECOND)
}

/// Multiply-adds a second of the oracle's product on square matrices, packing included.
pub fn model_rate(operand: DType, side: usize, threads: usize, duration: Duration) -> Result<f64> {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .build()
        .map_err(|error| Error::driver("starting a thread", error))?;
    Ok(pool.install(|| rate(operand, side, duration)))
}

/// A quick [`model_rate`] on all threads, for forecasts.
pub(super) fn model_rate_now() -> f64 {
    rate(DType::F16, 256, Duration::from_millis(30))
}

fn rate(operand: DType, side: usize, duration: Duration) -> f64 {
    let [a, b] = [1, 2].map(|seed| {
        let values = Array::noise(operand, &[side, side], seed, 1.0).values();
        Array2::from_shape_fn((side, side), |(row, column)| values[row * side + column])
    });
    let format = if operand == DType::F16 { Format::F16 } else { Format::Bf16 };
    let (started, mut products) = (Instant::now(), 0.0);
    while started.elapsed() < duration {
        black_box(product(a.view(), b.view(), format, Part::Whole));
        products += 1.0;
    }
    products * (side as f64).powi(3) / started.elapsed().as_secs_f64()
}
