//! `orthostep quality`

use std::path::PathBuf;

use clap::Args;
use ndarray::Array2;
use orthostep_reports::Report;

use super::backend::Backend;
use super::flags::{KernelFlags, parse};
use super::output::Output;
use super::{SUCCESS, kernels, report};
use crate::lab::bench::Workloads;
use crate::lab::files::TensorFile;
use crate::lab::forecast;
use crate::lab::quality::{self, Spectrum};
use crate::options::require;
use crate::{Coefficients, DType, Error, Iteration, Method, Result};

/// The singular values take n³ operations, on one core.
const MAX_SHORT_SIDE: usize = 4096;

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
    #[arg(long, default_value = "power-law", conflicts_with = "file", value_parser = parse::<Spectrum>)]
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
    #[arg(long, default_value = "auto", value_parser = parse::<Backend>)]
    backend: Backend,
    #[command(flatten)]
    kernel: KernelFlags,
}

impl Quality {
    pub fn run(&self, output: Output) -> Result<u8> {
        const WAYS: [(Method, DType); 3] = [
            (Method::Gram, DType::F16),
            (Method::Standard, DType::F16),
            (Method::Standard, DType::Bf16),
        ];
        let iteration = |table: &Coefficients| {
            let (coefficients, restarts) = (table.clone(), self.restarts.clone());
            let iteration =
                Iteration { coefficients, steps: self.ns_steps, restarts, ..Iteration::default() };
            iteration.validate().map(|()| iteration)
        };
        let iterations = self.coefficients.iter().map(iteration).collect::<Result<Vec<_>>>()?;
        require("backend", self.backend, self.backend != Backend::Oracle, "auto, cuda or cpu")?;
        let ((name, matrix), settings) = (self.matrix()?, self.kernel.settings());
        let (output, (backend, reason)) = (output.marked(&settings)?, self.backend.resolve()?);
        let device = backend.open(0)?;
        backend.announce(&device, &reason)?;
        kernels::require_exact(&device, &Iteration::default(), &settings)?;

        let (mut lines, mut rows) = (String::new(), Vec::new());
        for iteration in &iterations {
            for record in quality::measure(&device, &name, &matrix, iteration, &WAYS, &settings)? {
                lines += &output.measured("quality", &device, &record);
                for (step, values) in
                    record.singular_values.iter().enumerate().skip(usize::from(!rows.is_empty()))
                {
                    let at = |share: usize| {
                        values.as_ref().map_or("diverged".into(), |all| {
                            format!("{:.3e}", all[(all.len() - 1) * share / 2])
                        })
                    };
                    let error = step
                        .checked_sub(1)
                        .map_or("-".into(), |index| format!("{:.3}%", 100.0 * record.error[index]));
                    let way = [
                        record.coefficients.clone(),
                        record.method.to_string(),
                        record.operand.to_string(),
                    ];
                    let [table, method, operand] =
                        if step == 0 { ["input", "-", "-"].map(String::from) } else { way };
                    rows.push([
                        table,
                        method,
                        operand,
                        step.to_string(),
                        at(0),
                        at(1),
                        at(2),
                        error,
                    ]);
                }
            }
        }
        output.text(format!(
            "Singular values of {name}, {} by {}:",
            matrix.nrows(),
            matrix.ncols()
        ));
        output.table(
            [
                "table",
                "method",
                "operand",
                ">step",
                ">largest",
                ">median",
                ">smallest",
                ">from f64",
            ],
            &rows,
        );
        self.out
            .as_ref()
            .map_or(Ok(()), |folder| report::publish(Report::Quality, &lines, folder))?;
        Ok(SUCCESS)
    }

    fn matrix(&self) -> Result<(String, Array2<f64>)> {
        let fits = |rows: usize, columns: usize| {
            let short = rows.min(columns);
            require(
                "matrix",
                format!("{rows} by {columns}"),
                (1..=MAX_SHORT_SIDE).contains(&short),
                "from 1 to 4096 on its short side",
            )?;
            forecast::require_host_bytes(64 * rows * columns, "")
        };
        let Some(path) = &self.file else {
            let [batch, rows, columns] = Workloads::get().batch(&self.shape)?;
            require("shape", &self.shape, batch == 1, "one matrix, such as 192x576")?;
            return fits(rows, columns)
                .map(|()| (self.spectrum.to_string(), self.spectrum.matrix(rows, columns)));
        };
        let (file, refuse) = (TensorFile::open(path)?, |reason: String| Error::file(path, reason));
        let names: Vec<String> = file
            .tensors()
            .into_iter()
            .filter(|(_, info)| info.shape.len() > 1)
            .map(|(name, _)| name)
            .collect();
        let name = self
            .tensor
            .as_ref()
            .or(names.first().filter(|_| names.len() == 1))
            .filter(|name| names.contains(name));
        let choose = || refuse(format!("--tensor must name one of its matrices: {names:?}"));
        let name = name.ok_or_else(choose)?;
        let array = file.array(name)?.ok_or_else(choose)?;
        let [rows, columns] = array.shape.last_chunk().copied().unwrap_or_default();
        fits(rows, columns)?;
        let (all, len) = (array.values(), rows * columns);
        let values = all
            .chunks(len)
            .nth(self.index)
            .ok_or_else(|| refuse(format!("tensor {name} has {} matrices", all.len() / len)))?;
        if !values.iter().all(|&value| half::bf16::from_f32(value).is_finite()) {
            return Err(refuse(format!(
                "tensor {name} has a NaN, an infinity or a value too large for bf16"
            )));
        }
        let name =
            if array.shape.len() > 2 { format!("{name}[{}]", self.index) } else { name.clone() };
        Ok((name, quality::widened(values, rows, columns)))
    }
}
