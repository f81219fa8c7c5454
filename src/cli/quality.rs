//! `orthostep quality`

use std::path::PathBuf;

use clap::Args;
use orthostep_reports::Report;

use super::flags::{KernelFlags, TensorCoreFlag, parse};
use super::input_files::InputFiles;
use super::output::{Output, SUCCESS, open_device};
use super::pictures::RecordFolder;
use super::progress::Progress;
use super::table::Row;
use crate::lab::launch::Backend;
use crate::lab::workbench::quality::{self, Spectrum};
use crate::lab::workbench::require_exact;
use crate::{Coefficients, Iteration, Result};

#[derive(Args)]
pub(super) struct Quality {
    /// Safetensors. Without it, a matrix is made up
    #[arg(value_name = "FILE")]
    file: Option<PathBuf>,
    /// The file's tensor, if it has several
    #[arg(long, value_name = "NAME", requires = "file")]
    tensor: Option<String>,
    /// Which matrix, if the tensor has more than two axes
    #[arg(long, value_name = "N", default_value_t = 0, requires = "file")]
    index: usize,
    /// gaussian, flat, power-law, geometric or low-rank
    #[arg(long, default_value = "power-law", conflicts_with = "file", hide_possible_values = true)]
    spectrum: Spectrum,
    /// Of the made-up matrix
    #[arg(long, value_name = "ROWSxCOLUMNS", default_value = "192x576", conflicts_with = "file")]
    shape: String,
    /// A table, or rows as 'a,b,c;a,b,c'; may be repeated
    #[arg(long, value_name = "TABLE", default_values = ["classic", "quintic", "polar-express"], value_parser = parse::<Coefficients>, allow_hyphen_values = true)]
    coefficients: Vec<Coefficients>,
    /// Newton-Schulz steps
    #[arg(long, value_name = "N", default_value_t = 5)]
    ns_steps: usize,
    /// The steps after which the gram method restarts; give no value for none
    #[arg(long, value_name = "N,N", value_delimiter = ',', num_args = 0..=1)]
    restarts: Option<Vec<usize>>,
    /// Also write the records and a picture here
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// auto, cuda or cpu
    #[arg(long, default_value = "auto", hide_possible_values = true)]
    backend: Backend,
    #[command(flatten)]
    tensor_core: TensorCoreFlag,
    #[command(flatten)]
    kernel: KernelFlags,
}

impl Quality {
    pub fn run(&self, output: Output) -> Result<u8> {
        let iteration = |table: &Coefficients| {
            let (coefficients, restarts) = (table.clone(), self.restarts.clone());
            let iteration =
                Iteration { coefficients, steps: self.ns_steps, restarts, ..Iteration::default() };
            iteration.validate().map(|()| iteration)
        };
        let iterations = self.coefficients.iter().map(iteration).collect::<Result<Vec<_>>>()?;
        self.backend.require_engine()?;
        let settings = self.kernel.settings();
        let inputs = InputFiles::new(None, &settings)?.with(&self.file);
        let folder =
            self.out.as_ref().map(|out| RecordFolder::open(out, "quality", inputs)).transpose()?;
        let progress = Progress::counting("tables", iterations.len());
        let (name, matrix) = match &self.file {
            Some(path) => quality::from_file(path, self.tensor.as_ref(), self.index)?,
            None => quality::made_up(self.spectrum, &self.shape)?,
        };
        let (output, (_, device)) =
            (output.marked(&settings)?, open_device(self.backend, self.tensor_core.given)?);
        require_exact(&device, &Iteration::default(), &settings)?;

        let (mut lines, mut rows) = (String::new(), Vec::new());
        for iteration in &iterations {
            for record in quality::measure(&device, &name, &matrix, iteration, &settings)? {
                lines += &output.measured("quality", &device, &record);
                // Step 0 is the input, which all records share.
                let first = usize::from(!rows.is_empty());
                rows.extend((first..=record.error.len()).map(|step| row(&record, step)));
            }
            progress.bar.inc(1);
        }
        drop(progress);
        let (height, width) = matrix.dim();
        output.text(format!("Singular values of {name}, {height} by {width}:"));
        output.table(rows);
        folder.map_or(Ok(SUCCESS), |folder| folder.publish(Report::Quality, &lines))
    }
}

fn row(record: &quality::Record, step: usize) -> Row {
    let value = |halves: usize| match &record.singular_values[step] {
        Some(all) => format!("{:.3e}", all[(all.len() - 1) * halves / 2]),
        None => "diverged".into(),
    };
    let ([table, method, operand], error) = match step {
        0 => (["input", "-", "-"], "-".into()),
        _ => (
            [&record.coefficients, record.method.name(), record.operand.name()],
            format!("{:.3}%", 100.0 * record.error[step - 1]),
        ),
    };
    Row::default()
        .text("table", table)
        .text("method", method)
        .text("operand", operand)
        .number("step", step)
        .number("largest", value(0))
        .number("median", value(1))
        .number("smallest", value(2))
        .number("from f64", error)
}
