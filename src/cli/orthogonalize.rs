//! `orthostep orthogonalize`

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::flags::{IterationFlags, KernelFlags, TensorCoreFlag};
use super::input_files::InputFiles;
use super::output::{Output, SUCCESS, note, open_device};
use super::progress::Progress;
use super::staging::Staging;
use super::table::Row;
use crate::Result;
use crate::inspect::digest;
use crate::lab::launch::Backend;
use crate::lab::model::Array;
use crate::lab::model::files::{self, TensorFile};
use crate::lab::workbench::{check_matrix_file, orthogonalize_file, require_exact};

#[derive(Args)]
pub(super) struct Orthogonalize {
    /// Safetensors. The last two axes of each tensor are a matrix, and the others a batch
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// Where to write the results, as f32
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// auto, cuda, cpu or oracle
    #[arg(long, default_value = "auto", hide_possible_values = true)]
    backend: Backend,
    #[command(flatten)]
    tensor_core: TensorCoreFlag,
    #[command(flatten)]
    iteration: IterationFlags,
    #[command(flatten)]
    kernel: KernelFlags,
}

impl Orthogonalize {
    pub fn run(&self, output: Output) -> Result<u8> {
        let (iteration, settings) = (self.iteration.options()?.iteration, self.kernel.settings());
        let file = TensorFile::open(&self.input)?;
        check_matrix_file(&file)?;
        let inputs = InputFiles::new(None, &settings)?.with([&self.input]);
        inputs.check_output(&self.out)?;
        let ((backend, device), output) =
            (open_device(self.backend, self.tensor_core.given)?, output.marked(&settings)?);
        backend.check_kernels(&settings)?;
        require_exact(&device, &iteration, &settings)?;

        let (on_oracle, mut kernels) = (backend == Backend::Oracle, BTreeSet::new());
        let progress = Progress::doing(format!("orthogonalizing {}", self.input.display()));
        let results =
            orthogonalize_file(&file, &device, on_oracle, &iteration, &settings, &mut kernels)?;
        let arrays: Vec<_> = results.iter().map(|(name, result)| (name.as_str(), result)).collect();
        let mut staging = Staging::new(&inputs);
        staging.add(&self.out, &files::serialize(&self.out, &arrays, None)?)?;
        drop(progress);

        if !kernels.is_empty() {
            note(format!("products: {}", Vec::from_iter(kernels).join(", ")));
        }
        let tensor_core = device.tensor_core()?;
        output.table(arrays.into_iter().map(|(name, Array { shape, bytes, .. })| {
            let [rows, columns] = shape.last_chunk().copied().unwrap_or_default();
            let method = if iteration.uses_gram(rows, columns) { "gram" } else { "standard" };
            let digest = &digest(&[bytes])[..32];
            output.record(&json!({
                "tensor": name,
                "shape": shape,
                "backend": backend.to_string(),
                "tensor_core": tensor_core,
                "method": method,
                "digest": digest,
            }));
            let row = Row::default().text("tensor", name).text("shape", format!("{shape:?}"));
            row.text("method", method).text("digest", digest)
        }));
        staging.commit().map(|_| SUCCESS)
    }
}
