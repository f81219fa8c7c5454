//! The machine code of the kernels that a step on one batch runs.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use itertools::Itertools;
use rayon::prelude::*;

use super::test_plan::TestPlan;
use crate::inspect::{BatchShape, DeviceInfo, KernelConfig, Lowering, Nvrtc, Variant, nvrtc};
use crate::{Error, Iteration, Result};

/// One variant of a kernel, with the line of source that each instruction comes from.
pub struct Dump {
    /// The variant's name, as one for a file.
    pub stem: String,
    pub ptx: String,
    pub cubin: Vec<u8>,
    pub registers: usize,
    pub spill_bytes: usize,
}

pub fn dump_kernels(
    shape: BatchShape,
    iteration: &Iteration,
    kernels: &KernelConfig,
    card: DeviceInfo,
) -> Result<Vec<Dump>> {
    let lowered = Lowering::new(card, kernels).lower(&TestPlan::new(shape, iteration)?.plan)?;
    let variants = lowered.all().map(|launch| launch.variant.clone()).unique().collect_vec();
    let compiler = Nvrtc::get()?;
    let dump = |variant: &Variant| {
        let options = nvrtc::options(variant, card.capability);
        let compiled = compiler.compile(&kernels.sources, variant, &nvrtc::LAYOUTS, &options)?;
        let name = variant.to_string();
        let words = name.split(|it: char| !it.is_alphanumeric() && it != '_');
        Ok(Dump {
            stem: words.filter(|word| !word.is_empty()).join("-"),
            registers: compiled.count(" registers"),
            spill_bytes: compiled.count(" bytes spill stores"),
            ptx: compiled.ptx + "\n",
            cubin: compiled.cubin,
        })
    };
    variants.par_iter().with_max_len(1).map(dump).collect()
}

/// The SASS of a CUBIN. `None` if there is no such program.
pub fn disassemble(nvdisasm: &Path, cubin: &[u8]) -> Result<Option<Vec<u8>>> {
    let run = || {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(cubin)?;
        Command::new(nvdisasm).args(["--print-code", "--print-line-info"]).arg(file.path()).output()
    };
    let call = nvdisasm.display().to_string();
    match run() {
        Ok(output) if output.status.success() => Ok(Some(output.stdout)),
        Ok(output) => Err(Error::driver(&call, String::from_utf8_lossy(&output.stderr).trim())),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::driver(&call, error)),
    }
}
