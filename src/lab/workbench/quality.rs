//! How well an iteration does on one matrix: its singular values after each step, and its error against f64.

use std::path::Path;

use ndarray::Array2;
use orthostep_oracle::{singular_values, truth};
use serde::Serialize;

use super::orthogonalize::require_finite_as_bf16;
use crate::inspect::require;
use crate::lab::model::files::TensorFile;
use crate::lab::model::{Array, Workloads, forecast};
use crate::lab::parity::reference;
use crate::{DType, Device, Error, Iteration, Method, Orthogonalizer, Result, Settings, Tensor};

/// The singular values take n³ operations, on one core.
const MAX_SHORT_SIDE: usize = 4096;
/// Each method with each operand type that it allows.
const VARIANTS: [(Method, DType); 3] =
    [(Method::Gram, DType::F16), (Method::Standard, DType::F16), (Method::Standard, DType::Bf16)];

/// The singular values of a made-up matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Spectrum {
    /// Those of Gaussian noise.
    Gaussian,
    /// All equal.
    Flat,
    /// The k-th is 1/k, much as in real gradients.
    PowerLaw,
    /// From 1 to 1e-4, evenly on a log scale.
    Geometric,
    /// Four equal ones, and zeros.
    LowRank,
}

impl Spectrum {
    fn matrix(self, rows: usize, columns: usize) -> Array2<f64> {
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

fn require_affordable(rows: usize, columns: usize) -> Result<()> {
    let fits = (1..=MAX_SHORT_SIDE).contains(&rows.min(columns));
    require("matrix", format!("{rows} by {columns}"), fits, "from 1 to 4096 on its short side")?;
    forecast::require_host_bytes(64 * rows * columns, "")
}

/// A matrix with this spectrum and a shape such as `192x576`, and a name for it.
pub fn made_up(spectrum: Spectrum, shape: &str) -> Result<(String, Array2<f64>)> {
    let [batch, rows, columns] = Workloads::get().batch(shape)?;
    require("shape", shape, batch == 1, "one matrix, such as 192x576")?;
    require_affordable(rows, columns)?;
    Ok((spectrum.to_string(), spectrum.matrix(rows, columns)))
}

/// Matrix `index` of a tensor in a file, and a name for it. The only tensor need not be named.
pub fn from_file(
    path: &Path,
    tensor: Option<&String>,
    index: usize,
) -> Result<(String, Array2<f64>)> {
    let (file, refuse) = (TensorFile::open(path)?, |reason: String| Error::file(path, reason));
    let matrices = file.tensors().into_iter().filter(|(_, info)| info.shape.len() > 1);
    let names: Vec<String> = matrices.map(|(name, _)| name).collect();
    let only = names.first().filter(|_| names.len() == 1);
    let choose = || refuse(format!("--tensor must name one of its matrices: {names:?}"));
    let name = tensor.or(only).filter(|name| names.contains(name)).ok_or_else(choose)?;
    let array = file.array(name)?.ok_or_else(choose)?;
    let [rows, columns] = array.shape.last_chunk().copied().unwrap_or_default();
    require_affordable(rows, columns)?;
    let (all, len) = (array.values(), rows * columns);
    let too_few = || refuse(format!("tensor {name} has {} matrices", all.len() / len));
    let values = all.chunks(len).nth(index).ok_or_else(too_few)?;
    require_finite_as_bf16(&file, name, values)?;
    let name = if array.shape.len() > 2 { format!("{name}[{index}]") } else { name.clone() };
    Ok((name, widened(values, rows, columns)))
}

fn noise(rows: usize, columns: usize, seed: u64) -> Array2<f64> {
    widened(&Array::noise(DType::F32, &[rows, columns], seed, 1.0).values(), rows, columns)
}

fn widened(values: &[f32], rows: usize, columns: usize) -> Array2<f64> {
    Array2::from_shape_fn((rows, columns), |(row, column)| values[row * columns + column].into())
}

/// Gram-Schmidt on the rows.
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
    /// Those of the normalised input, and after each step. `None` once it has diverged.
    pub singular_values: Vec<Option<Vec<f64>>>,
    /// After each step, relative to the same steps in f64.
    pub error: Vec<f64>,
}

/// One record for each of the [`VARIANTS`].
/// The matrix is first rounded to bf16, as a direction is.
pub fn measure(
    device: &Device,
    name: &str,
    matrix: &Array2<f64>,
    iteration: &Iteration,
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
        let (shape, singular_values, error) = ([rows, columns], vec![first.clone()], vec![]);
        Record { input, shape, coefficients, method, operand, singular_values, error }
    };
    let mut records: Vec<Record> = VARIANTS.iter().map(record).collect();

    for (steps, row) in (1..).zip(reference::iteration(iteration).coefficients) {
        exact = truth::step(exact.view(), row);
        for record in &mut records {
            let mut shorter = Iteration { steps, ..iteration.clone() };
            (shorter.method, shorter.operand) = (record.method, record.operand);
            shorter.restarts.iter_mut().for_each(|restarts| restarts.retain(|&at| at < steps));
            Orthogonalizer::new(device, shorter, settings.clone())?.run(&input, &output)?;
            let found = widened(&output.to_f32()?, rows, columns);
            let size = truth::norm(exact.view()).max(f64::MIN_POSITIVE);
            record.error.push(truth::norm((&found - &exact).view()) / size);
            record.singular_values.push(spectrum(&found));
        }
    }
    Ok(records)
}
