//! `orthostep kernels dump`

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;

use super::flags::{IterationFlags, KernelFlags};
use super::input_files::InputFiles;
use super::output::{Output, SUCCESS, note};
use super::progress::Progress;
use super::staging::Staging;
use super::table::Row;
use crate::inspect::{BatchShape, DeviceInfo, KernelConfig, device_info};
use crate::lab::launch::Backend;
use crate::lab::model::{Workloads, h100};
use crate::lab::workbench::{disassemble, dump_kernels};
use crate::{Error, Result};

#[derive(Args)]
pub(super) struct Dump {
    /// A workload of `bench orthogonalize`, or a shape such as 16x1024x4096
    #[arg(value_name = "SHAPE")]
    shape: String,
    /// Where the files go
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The disassembler that makes SASS [default: nvdisasm, if it is on the path]
    #[arg(long, value_name = "PROGRAM")]
    nvdisasm: Option<PathBuf>,
    #[command(flatten)]
    iteration: IterationFlags,
    #[command(flatten)]
    kernel: KernelFlags,
}

impl Dump {
    pub fn run(&self, output: Output) -> Result<u8> {
        let (settings, iteration) = (self.kernel.settings(), self.iteration.options()?.iteration);
        let [batch, rows, columns] = Workloads::get().batch(&self.shape)?;
        let (output, kernels) = (output.marked(&settings)?, KernelConfig::load(&settings)?);
        let inputs = InputFiles::new(None, &settings)?;
        let mut staging = Staging::in_folder(&inputs, &self.out)?;
        let (backend, reason) = Backend::Auto.resolve()?;
        let device = backend.open(0, None)?;
        let card = device.gpu().map_or(h100::CARD, device_info);
        let DeviceInfo { capability: (major, minor), .. } = card;
        let name = if device.gpu().is_some() { device.to_string() } else { "an H100".into() };
        note(format!("compiling for {name}, of compute capability {major}.{minor}{reason}"));

        let progress = Progress::doing("compiling");
        let nvdisasm = self.nvdisasm.as_deref().unwrap_or(Path::new("nvdisasm"));
        let (mut table, mut has_sass) = (Vec::new(), true);
        for dump in dump_kernels(BatchShape { batch, rows, columns }, &iteration, &kernels, card)? {
            let sass = disassemble(nvdisasm, &dump.cubin)?;
            if sass.is_none() && self.nvdisasm.is_some() {
                return Err(Error::file(nvdisasm, "there is no such program"));
            }
            has_sass &= sass.is_some();
            let forms =
                [("ptx", Some(dump.ptx.into())), ("cubin", Some(dump.cubin)), ("sass", sass)];
            let mut files = Vec::new();
            for (extension, bytes) in forms.into_iter().filter_map(|it| Some((it.0, it.1?))) {
                let name = format!("{}.{extension}", dump.stem);
                staging.add(&self.out.join(&name), &bytes)?;
                files.push(name);
            }
            let (kernel, registers, spill_bytes) = (dump.stem, dump.registers, dump.spill_bytes);
            output.record(&json!({"kernel": kernel, "registers": registers, "spill_bytes": spill_bytes, "files": files}));
            let row = Row::default().text("kernel", kernel).number("registers", registers);
            table.push(row.number("spill bytes", spill_bytes));
        }
        drop(progress);
        output.table(table);
        let count = staging.commit()?.len();
        note(format!("wrote {count} files to {}", self.out.display()));
        if !has_sass {
            note(
                "there is no SASS, as nvdisasm is not on the path; the CUDA toolkit has it, and so does `pip install nvidia-cuda-nvdisasm`, with --nvdisasm to say where",
            );
        }
        Ok(SUCCESS)
    }
}
