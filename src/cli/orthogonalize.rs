//! `orthostep orthogonalize`

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::SUCCESS;
use super::backend::Backend;
use super::flags::{IterationFlags, KernelFlags, parse};
use super::output::{Output, note};
use crate::lab::files::{self, TensorFile};
use crate::lab::{Array, forecast, reference};
use crate::{DType, Error, Orthogonalizer, Result, Route, Tensor, digest};

#[derive(Args)]
pub(super) struct Orthogonalize {
    /// Safetensors. The last two axes of each tensor are a matrix, and the others a batch
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Where to write the results, as f32
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// auto, cuda, cpu or oracle
    #[arg(long, default_value = "auto", value_parser = parse::<Backend>)]
    backend: Backend,
    #[command(flatten)]
    iteration: IterationFlags,
    #[command(flatten)]
    kernel: KernelFlags,
}

impl Orthogonalize {
    pub fn run(&self, output: Output) -> Result<u8> {
        let (iteration, file) =
            (self.iteration.options()?.iteration, TensorFile::open(&self.input)?);
        let mut elements = 0;
        for (name, info) in file.tensors() {
            file.float_type(&name, info)?;
            Route::Stack
                .matrices(&name, &info.shape)
                .map_err(|error| Error::file(&self.input, error))?;
            elements += info.shape.iter().product::<usize>();
        }
        // The results, the file that they are put into, and a tensor's working copies.
        forecast::require_host_bytes(elements * 20, "")?;
        files::check_writable(&self.out)?;
        let (backend, reason) = self.backend.resolve()?;
        let device = backend.open(0)?;
        backend.announce(&device, &reason)?;
        let (settings, output) = (self.kernel.settings(), output.marked(&self.kernel.settings())?);
        backend.check_kernels(&settings)?;
        super::kernels::require_exact(&device, &iteration, &settings)?;

        let mut orthogonalizer = Orthogonalizer::new(&device, iteration.clone(), settings)?;
        let (mut results, mut kernels) = (Vec::new(), BTreeSet::new());
        for (name, _) in file.tensors() {
            let Some(input) = file.array(&name)? else { continue };
            if !input.values().iter().all(|&value| half::bf16::from_f32(value).is_finite()) {
                return Err(Error::file(
                    &self.input,
                    format!("tensor {name} has a NaN, an infinity or a value too large for bf16"),
                ));
            }
            let result = if backend == Backend::Oracle {
                reference::orthogonalize(&name, &input, &iteration)?
            } else {
                let result = Tensor::zeros(&device, DType::F32, &input.shape)?;
                orthogonalizer.run(&input.upload(&device)?, &result)?;
                kernels.extend(orthogonalizer.product_kernels());
                Array::download(&result)?
            };
            if !result.values().iter().all(|value| value.is_finite()) {
                return Err(Error::tensor(
                    &name,
                    "the iteration diverged; use other coefficients, or more restarts",
                ));
            }
            results.push((name, result));
        }
        files::write(
            &self.out,
            &results.iter().map(|(name, result)| (name.as_str(), result)).collect::<Vec<_>>(),
            None,
        )?;

        if !kernels.is_empty() {
            note(format!("products: {}", Vec::from_iter(kernels).join(", ")));
        }
        let row = |(name, result): &(String, Array)| {
            let size = result.shape.last_chunk().copied().unwrap_or([0, 0]);
            let method = if iteration.uses_gram(size[0], size[1]) { "gram" } else { "standard" };
            let digest = &digest(&[&result.bytes])[..32];
            output.record(&json!({"tensor": name, "shape": result.shape, "backend": backend.name(), "method": method, "digest": digest}));
            [name.clone(), format!("{:?}", result.shape), method.into(), digest.into()]
        };
        output.table(
            ["tensor", "shape", "method", "digest"],
            &results.iter().map(row).collect::<Vec<_>>(),
        );
        Ok(SUCCESS)
    }
}
