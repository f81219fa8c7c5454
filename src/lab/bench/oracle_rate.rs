//! The speed of the oracle's product.

use std::hint::black_box;
use std::time::{Duration, Instant};

use ndarray::Array2;
use orthostep_oracle::Format;
use orthostep_oracle::tensor_core::{Part, Simd};
use serde::Serialize;

use crate::inspect::require;
use crate::lab::model::Array;
use crate::{DType, Error, Result, TensorCore};

const SIDE: usize = 512;

#[derive(Serialize)]
pub struct Record {
    pub workload: DType,
    pub peer: &'static str,
    pub ms: f64,
    pub side: usize,
    pub threads: usize,
    pub simd: &'static str,
    /// Whether the oracle and the CPU backend take these instructions here.
    pub default: bool,
    pub multiply_adds_a_second: f64,
}

/// Times a product of square matrices, packing included.
pub fn measure(
    workload: DType,
    tensor_core: TensorCore,
    simd: Simd,
    threads: usize,
) -> Result<Record> {
    require("workload", workload, workload != DType::F32, "f16 or bf16")?;
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    let pool = pool.map_err(|error| Error::driver("starting a thread", error))?;
    let multiply_adds_a_second =
        pool.install(|| rate(tensor_core, simd, workload, SIDE, Duration::from_millis(500)));
    let ms = 1e3 * (SIDE as f64).powi(3) / multiply_adds_a_second;
    let (simd, default) = (simd.name(), simd == Simd::detect());
    let (peer, side) = ("orthostep", SIDE);
    Ok(Record { workload, peer, ms, side, threads, simd, default, multiply_adds_a_second })
}

/// Multiply-adds a second on all threads, measured briefly for forecasts.
pub fn quick_rate() -> f64 {
    rate(TensorCore::Hopper, Simd::detect(), DType::F16, 256, Duration::from_millis(30))
}

fn rate(
    tensor_core: TensorCore,
    simd: Simd,
    operand: DType,
    side: usize,
    duration: Duration,
) -> f64 {
    let [a, b] = [1, 2].map(|seed| {
        let values = Array::noise(operand, &[side, side], seed, 1.0).values();
        Array2::from_shape_fn((side, side), |(row, column)| values[row * side + column])
    });
    let format = if operand == DType::F16 { Format::F16 } else { Format::Bf16 };
    let (started, mut products) = (Instant::now(), 0.0);
    while started.elapsed() < duration {
        black_box(tensor_core.model().product(simd, a.view(), b.view(), format, Part::Whole));
        products += 1.0;
    }
    products * (side as f64).powi(3) / started.elapsed().as_secs_f64()
}
