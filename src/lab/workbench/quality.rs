//! How well an iteration does on one matrix: its singular values after each step, and its error against f64.

use ndarray::Array2;
use orthostep_oracle::{singular_values, truth};
use serde::Serialize;

use super::matrices::{Named, widened};
use crate::lab::parity::reference;
use crate::{DType, Device, Iteration, Method, Orthogonalizer, Result, Settings, Tensor};

/// Each method with each operand type that it allows.
const VARIANTS: [(Method, DType); 3] =
    [(Method::Gram, DType::F16), (Method::Standard, DType::F16), (Method::Standard, DType::Bf16)];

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
pub fn measure(
    device: &Device,
    named: &Named,
    iteration: &Iteration,
    settings: &Settings,
) -> Result<Vec<Record>> {
    let (input, (rows, columns)) = (named.upload(device)?, named.matrix.dim());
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
        let (input, coefficients) = (named.name.clone(), iteration.coefficients.to_string());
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
            Orthogonalizer::trusting_kernels(device, shorter, settings.clone())?
                .run(&input, &output)?;
            let found = widened(&output.to_f32()?, rows, columns);
            let size = truth::norm(exact.view()).max(f64::MIN_POSITIVE);
            record.error.push(truth::norm((&found - &exact).view()) / size);
            record.singular_values.push(spectrum(&found));
        }
    }
    Ok(records)
}
