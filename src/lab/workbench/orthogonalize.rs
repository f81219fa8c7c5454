//! Runs the iteration on each tensor of a file.

use std::collections::BTreeSet;

use crate::lab::model::files::TensorFile;
use crate::lab::model::{Array, forecast};
use crate::lab::parity::reference;
use crate::{DType, Device, Error, Iteration, Orthogonalizer, Result, Route, Settings, Tensor};

/// Checks, from the header alone, that the file holds matrices and that they fit in memory.
pub fn check_matrix_file(file: &TensorFile) -> Result<()> {
    let mut elements = 0;
    for (name, info) in file.tensors() {
        file.float_type(&name, info)?;
        Route::Stack
            .matrices(&name, &info.shape)
            .map_err(|error| Error::file(&file.path, error))?;
        elements += info.shape.iter().product::<usize>();
    }
    // The results, the file that they are put into, and a tensor's working copies.
    forecast::require_host_bytes(elements * 20, "")
}

/// The iteration starts by rounding to bf16.
pub(super) fn require_finite_as_bf16(file: &TensorFile, name: &str, values: &[f32]) -> Result<()> {
    if values.iter().all(|&value| half::bf16::from_f32(value).is_finite()) {
        return Ok(());
    }
    let reason = format!("tensor {name} has a NaN, an infinity or a value too large for bf16");
    Err(Error::file(&file.path, reason))
}

/// Returns each tensor's f32 result, and adds the product kernels that ran to `kernels`. With
/// `on_oracle`, the device is the CPU, and only says whose rounding to follow.
pub fn orthogonalize_file(
    file: &TensorFile,
    device: &Device,
    on_oracle: bool,
    iteration: &Iteration,
    settings: &Settings,
    kernels: &mut BTreeSet<String>,
) -> Result<Vec<(String, Array)>> {
    let mut orthogonalizer =
        Orthogonalizer::trusting_kernels(device, iteration.clone(), settings.clone())?;
    let mut results = Vec::new();
    for (name, _) in file.tensors() {
        let Some(input) = file.array(&name)? else { continue };
        require_finite_as_bf16(file, &name, &input.values())?;
        let result = if on_oracle {
            reference::orthogonalize(device.emulated, &name, &input, iteration)?
        } else {
            let result = Tensor::zeros(device, DType::F32, &input.shape)?;
            orthogonalizer.run(&input.upload(device)?, &result)?;
            kernels.extend(orthogonalizer.product_kernels());
            Array::download(&result)?
        };
        if !result.is_finite() {
            let reason = "the iteration diverged; use other coefficients, or more restarts";
            return Err(Error::tensor(&name, reason));
        }
        results.push((name, result));
    }
    Ok(results)
}
