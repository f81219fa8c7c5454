//! How well an iteration does on one matrix: its singular values after each step, and its error against f64.

use ndarray::Array2;
use orthostep_oracle::{singular_values, truth};
use serde::Serialize;

use super::Array;
use crate::options::named;
use crate::{DType, Device, Iteration, Method, Orthogonalizer, Result, Settings, Tensor};

named! {
    /// The singular values of a made-up matrix.
    "spectrum", enum Spectrum {
        /// Those of Gaussian noise.
        Gaussian = "gaussian",
        /// All equal.
        Flat = "flat",
        /// The k-th is 1/k, much as in real gradients.
        PowerLaw = "power-law",
        /// From 1 to 1e-4, evenly on a log scale.
        Geometric = "geometric",
        /// Four equal ones, and zeros.
        LowRank = "low-rank",
    }
}

impl Spectrum {
    pub fn matrix(self, rows: usize, columns: usize) -> Array2<f64> {
        let short = rows.min(columns);
        let value = |k: usize| match self {
            Self::PowerLaw => 1.0 / (k + 1) as f64,
            Self::Geometric => 1e-4f64.powf(k as f64 / (short - 1).max(1) as f64),
            Self::LowRank => f64::from(k < 4),
            Self::Flat | Self::Gaussian => 1.0,
        };
        if self == Self::Gaussian {
            return noise(rows, columns, 0);
        }
        let mut left = orthonormal(noise(short, rows, 1));
        left.rows_mut().into_iter().enumerate().for_each(|(k, mut row)| row *= value(k));
        truth::product(left.t(), orthonormal(noise(short, columns, 2)).view())
    }
}

fn noise(rows: usize, columns: usize, seed: u64) -> Array2<f64> {
    widened(&Array::noise(DType::F32, &[rows, columns], seed, 1.0).values(), rows, columns)
}

pub fn widened(values: &[f32], rows: usize, columns: usize) -> Array2<f64> {
    Array2::from_shape_fn((rows, columns), |(row, column)| values[row * columns + column].into())
}

/// Gram and Schmidt's, on the rows.
fn orthonormal(mut rows: Array2<f64>) -> Array2<f64> {
    for k in 0..rows.nrows() {
        let own = &rows.row(k) / truth::norm(rows.row(k));
        rows.row_mut(k).assign(&own);
        for mut row in rows.rows_mut().into_iter().skip(k + 1) {
            let along = row.dot(&own);
            row.scaled_add(-along, &own);
        }
    }
    rows
}

#[derive(Serialize)]
pub struct Record {
    pub input: String,
    pub shape: [usize; 2],
    pub coefficients: String,
    pub method: Method,
    pub operand: DType,
    /// Of the normalised input, and after each step. `None` once it has diverged.
    pub singular_values: Vec<Option<Vec<f64>>>,
    /// After each step, relative to the same steps in f64.
    pub error: Vec<f64>,
}

/// One record for each way, a method and an operand type, of evaluating the iteration's polynomial.
/// The matrix is first rounded to bf16, as a direction is.
pub fn measure(
    device: &Device,
    name: &str,
    matrix: &Array2<f64>,
    iteration: &Iteration,
    ways: &[(Method, DType)],
    settings: &Settings,
) -> Result<Vec<Record>> {
    let ((rows, columns), values) =
        (matrix.dim(), matrix.iter().map(|&value| value as f32).collect::<Vec<_>>());
    let input = Tensor::from_f32(device, DType::Bf16, &[rows, columns], &values)?;
    let output = Tensor::zeros(device, DType::F32, &[rows, columns])?;
    // Four digits are more than a picture shows.
    let spectrum = |x: &Array2<f64>| {
        let short = |value: f64| format!("{value:.3e}").parse().unwrap_or(value);
        singular_values(x.view()).map(|values| values.into_iter().map(short).collect::<Vec<_>>())
    };
    let mut exact =
        truth::normalise(widened(&input.to_f32()?, rows, columns).view(), iteration.eps);
    let first = spectrum(&exact);
    let record = |&(method, operand): &(Method, DType)| {
        let (input, coefficients) = (name.into(), iteration.coefficients.to_string());
        Record {
            input,
            shape: [rows, columns],
            coefficients,
            method,
            operand,
            singular_values: vec![first.clone()],
            error: Vec::new(),
        }
    };
    let mut records: Vec<Record> = ways.iter().map(record).collect();

    for (steps, row) in (1..).zip(iteration.rows()) {
        exact = truth::step(exact.view(), row);
        for record in &mut records {
            let restarts = iteration
                .restarts
                .as_ref()
                .map(|all| all.iter().copied().filter(|&at| at < steps).collect());
            let shorter = Iteration {
                steps,
                restarts,
                method: record.method,
                operand: record.operand,
                ..iteration.clone()
            };
            Orthogonalizer::new(device, shorter, settings.clone())?.run(&input, &output)?;
            let found = widened(&output.to_f32()?, rows, columns);
            record.error.push(
                truth::norm((&found - &exact).view())
                    / truth::norm(exact.view()).max(f64::MIN_POSITIVE),
            );
            record.singular_values.push(spectrum(&found));
        }
    }
    Ok(records)
}
