//! The speed of the iteration and of a whole step, each beside a cuBLAS baseline and a floor.

use serde::Serialize;

use super::cublas::CublasBaseline;
use super::fixture::BenchFixture;
use super::timing::{Timing, time};
use crate::lab::model::{Array, Model, Shape, h100};
use crate::{DType, Device, Error, Options, Orthogonalizer, Result, Settings, Tensor};

#[derive(Serialize)]
pub struct SpeedRecord {
    pub workload: String,
    pub peer: &'static str,
    /// `None` for a whole step.
    pub shape: Option<Shape>,
    #[serde(flatten)]
    pub timing: Timing,
    pub workspace_mib: f64,
    /// `None` without cuBLAS.
    pub cublas_ms: Option<f64>,
    pub floor_ms: f64,
    pub kernels: Vec<String>,
}

/// A time, the workspace's bytes, and the product kernels that ran.
type Measured = (Timing, usize, Vec<String>);

pub struct SpeedBench {
    device: Device,
    options: Options,
    settings: Settings,
    baseline: Result<CublasBaseline>,
}

impl SpeedBench {
    pub fn new(device: &Device, options: Options, settings: Settings) -> Self {
        Self { device: device.clone(), options, settings, baseline: CublasBaseline::new(device) }
    }

    /// Why there is no baseline, if there is none.
    pub fn missing_baseline(&self) -> Option<&Error> {
        self.baseline.as_ref().err()
    }

    /// bf16 in and the operand type out, normalisation included.
    pub fn orthogonalize(&self, workload: &str, shape: Shape) -> Result<SpeedRecord> {
        let Self { device, options: Options { iteration, .. }, settings, .. } = self;
        // The block frees its memory before the baseline runs.
        let measured = {
            let input = Array::noise(DType::Bf16, &shape, 0, 1.0).upload(device)?;
            let output = Tensor::zeros(device, iteration.operand, &shape)?;
            let mut orthogonalizer =
                Orthogonalizer::trusting_kernels(device, iteration.clone(), settings.clone())?;
            let timing = time(device, || orthogonalizer.run(&input, &output))?;
            (timing, orthogonalizer.workspace_bytes(), orthogonalizer.product_kernels())
        };
        // Each element is read and written once, in 16 bits.
        Ok(SpeedRecord { shape: Some(shape), ..self.record(workload, &[shape], 4.0, measured)? })
    }

    /// f32 weights and gradients, the guard included.
    pub fn step(&self, workload: &str, model: &Model) -> Result<SpeedRecord> {
        let measured = {
            let fixture = BenchFixture::whole(&self.device, &model.with_type(DType::F32))?;
            let mut optimizer = fixture.optimizer(&self.options, &self.settings)?;
            let timing = time(&self.device, || fixture.step(&mut optimizer))?;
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
        // For each element, a step reads three f32 and writes two.
        self.record(workload, &batches, 20.0, measured)
    }

    fn record(
        &self,
        workload: &str,
        batches: &[Shape],
        bytes_an_element: f64,
        (timing, workspace_bytes, kernels): Measured,
    ) -> Result<SpeedRecord> {
        let cublas_ms = self.baseline.as_ref().ok().map(|baseline| baseline.milliseconds(batches));
        Ok(SpeedRecord {
            workload: workload.into(),
            peer: "orthostep",
            shape: None,
            timing,
            workspace_mib: workspace_bytes as f64 / f64::from(1 << 20),
            cublas_ms: cublas_ms.transpose()?,
            floor_ms: h100::floor_ms(batches, bytes_an_element),
            kernels,
        })
    }
}
