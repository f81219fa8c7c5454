//! `orthostep quality`

use std::path::PathBuf;

use clap::Args;
use itertools::Itertools;
use orthostep_reports::Report;

use super::flags::{KernelFlags, TensorCoreFlag, parse};
use super::input_files::InputFiles;
use super::output::{Output, SUCCESS, note, open_device};
use super::pictures::RecordFolder;
use super::progress::{Progress, forecast_on_cpu};
use super::table::Row;
use crate::lab::launch::Backend;
use crate::lab::workbench::matrices::{self, MatrixFile, Named, Spectrum};
use crate::lab::workbench::ranking::{Candidate, Ranking};
use crate::lab::workbench::{minimax, quality, require_exact};
use crate::{Coefficients, Device, Error, Iteration, Result, Settings};

#[derive(Args)]
pub(super) struct Quality {
    /// Safetensors. Without it, a matrix is made up
    #[arg(value_name = "FILE")]
    file: Option<PathBuf>,
    /// One of the file's tensors. Without it, a file that has several is ranked
    #[arg(long, value_name = "NAME", requires = "file")]
    tensor: Option<String>,
    /// Which matrix, if the tensor has more than two axes
    #[arg(long, value_name = "N", default_value_t = 0, requires = "file")]
    index: usize,
    /// Rank tables, step counts and restarts by their distance from the polar factor and their cost
    #[arg(long, conflicts_with = "index")]
    rank: bool,
    /// gaussian, flat, power-law, geometric or low-rank
    #[arg(long, default_value = "power-law", conflicts_with = "file", hide_possible_values = true)]
    spectrum: Spectrum,
    /// Of the made-up matrix
    #[arg(long, value_name = "ROWSxCOLUMNS", default_value = "192x576", conflicts_with = "file")]
    shape: String,
    /// A table, or rows as 'a,b,c;a,b,c'; may be repeated
    #[arg(long, value_name = "TABLE", default_values = ["classic", "quintic", "polar-express"], value_parser = parse::<Coefficients>, allow_hyphen_values = true)]
    coefficients: Vec<Coefficients>,
    /// Add the minimax table for singular values from this share of the norm up, and print it
    #[arg(long, value_name = "LOWER", allow_hyphen_values = true)]
    fit: Option<f64>,
    /// Each fitted row divides its input by this, as a margin for rounding
    #[arg(long, value_name = "FACTOR", default_value_t = 1.05, requires = "fit")]
    fit_margin: f64,
    /// Newton-Schulz steps. A ranking tries each number up to this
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

/// What both kinds of study are run with.
struct Study<'a> {
    tables: Vec<Iteration>,
    /// The last of them, if it was fitted.
    fitted: Option<Coefficients>,
    device: &'a Device,
    settings: &'a Settings,
    output: Output,
}

impl Quality {
    pub fn run(&self, output: Output) -> Result<u8> {
        let iteration = |table: &Coefficients| {
            let (coefficients, restarts) = (table.clone(), self.restarts.clone());
            let iteration =
                Iteration { coefficients, steps: self.ns_steps, restarts, ..Iteration::default() };
            iteration.validate().map(|()| iteration)
        };
        let mut tables = self.coefficients.iter().map(iteration).collect::<Result<Vec<_>>>()?;
        let fitted = self.fit.map(|lower| self.fitted_table(lower)).transpose()?;
        tables.extend(fitted.as_ref().map(iteration).transpose()?);
        self.backend.require_engine()?;
        let settings = &self.kernel.settings();
        let inputs = InputFiles::new(None, settings)?.with(&self.file);
        let folder =
            self.out.as_ref().map(|out| RecordFolder::open(out, "quality", inputs)).transpose()?;
        let file = self.file.as_ref().map(|path| MatrixFile::open(path, self.tensor.as_ref()));
        let file = file.transpose()?;
        let ranks = self.rank || file.as_ref().is_some_and(|file| file.tensors.len() > 1);
        if ranks && self.index > 0 {
            return Err(Error::option("--index", "it needs --tensor, as the file has several"));
        }
        let output = output.marked(settings)?;
        let device = &open_device(self.backend, self.tensor_core.given)?.1;
        require_exact(device, &Iteration::default(), settings)?;

        let study = Study { tables, fitted, device, settings, output };
        let made_up = || matrices::made_up(self.spectrum, &self.shape);
        let lines = match (self.file.as_ref().zip(file), ranks) {
            (Some((path, file)), true) => {
                let stem = path.file_stem().unwrap_or_default().to_string_lossy();
                study.rank_file(self.tensor.as_deref().unwrap_or(&stem), &file)?
            }
            (Some((_, file)), false) => study.follow(&file.one(self.index)?)?,
            (None, true) => {
                let named = made_up()?;
                let sizes = [named.matrix.dim().into()];
                study.rank(&self.spectrum.to_string(), &sizes, [Ok(named)].into_iter())?
            }
            (None, false) => study.follow(&made_up()?)?,
        };
        if let Some(table) = &study.fitted {
            output.text(format!("\nThe fitted table: --coefficients '{table}'"));
        }
        folder.map_or(Ok(SUCCESS), |folder| folder.publish(Report::Quality, &lines))
    }

    /// The kernels take coefficients as f32, so no more digits are kept.
    fn fitted_table(&self, lower: f64) -> Result<Coefficients> {
        let rows = minimax::fit(lower, self.ns_steps, self.fit_margin)?;
        rows.iter().map(|row| row.iter().map(|&it| it as f32).join(",")).join(";").parse()
    }
}

impl Study<'_> {
    fn label(&self, table: &Coefficients) -> String {
        if self.fitted.as_ref() == Some(table) { "fitted".into() } else { table.to_string() }
    }

    /// Prints one matrix's singular values after each step. Returns the records.
    fn follow(&self, named: &Named) -> Result<String> {
        let (mut lines, mut rows, output) = (String::new(), Vec::new(), self.output);
        let progress = Progress::counting("tables", self.tables.len());
        for table in &self.tables {
            let label = self.label(&table.coefficients);
            for record in quality::measure(self.device, named, table, self.settings)? {
                lines += &output.measured("quality", self.device, &record);
                // Step 0 is the input, which all records share.
                let first = usize::from(!rows.is_empty());
                rows.extend((first..=record.error.len()).map(|step| row(&label, &record, step)));
            }
            progress.bar.inc(1);
        }
        drop(progress);
        let (height, width) = named.matrix.dim();
        output.text(format!("Singular values of {}, {height} by {width}:", named.name));
        output.table(rows);
        Ok(lines)
    }

    fn rank_file(&self, input: &str, file: &MatrixFile) -> Result<String> {
        let mut taken = file.for_muon();
        if let left @ 1.. = file.tensors.len() - taken.len() {
            note(format!(
                "left out {left} that go to AdamW by their names; --tensor takes any one"
            ));
        }
        let mut sizes = Vec::new();
        taken.retain(|(tensor, route)| {
            let own =
                file.sizes(*tensor, route).inspect_err(|error| note(format!("left out: {error}")));
            own.map(|own| sizes.extend(own)).is_ok()
        });
        let all = taken.iter().map(|(tensor, route)| file.read(*tensor, route)).flatten_ok();
        self.rank(input, &sizes, all)
    }

    /// Prints the candidates from the cheapest on, and the winner. Returns the records.
    fn rank(
        &self,
        input: &str,
        sizes: &[[usize; 2]],
        matrices: impl Iterator<Item = Result<Named>>,
    ) -> Result<String> {
        let (mut ranking, output) = (Ranking::new(input, &self.tables, sizes), self.output);
        if self.device.gpu().is_none() {
            forecast_on_cpu(ranking.flops(sizes));
        }
        let (progress, mut count) = (Progress::counting("matrices", sizes.len()), 0);
        for named in matrices {
            let named = named?;
            progress.bar.set_message(named.name.clone());
            match ranking.add(self.device, self.settings, &named)? {
                true => count += 1,
                false => note(format!("left out {}, which is all zeros", named.name)),
            }
            progress.bar.inc(1);
        }
        drop(progress);
        if count == 0 {
            return Err(Error::tensor(input, "it has no matrix to rank on"));
        }

        let (mut lines, mut rows) = (String::new(), Vec::new());
        for (candidate, is_best) in ranking.by_cost() {
            lines += &output.measured("ranking", self.device, candidate);
            if is_best || candidate.default || candidate.diverged > 0 {
                rows.push(self.ranked_row(candidate, count));
            }
        }
        let all = ranking.candidates.len();
        output.text(format!("Of {all} iterations on {input}, those that nothing as cheap beats, and any that diverge:"));
        output.table(rows);
        let (default, winner) = (ranking.candidates.iter().find(|it| it.default), ranking.winner());
        let limit = default.map_or("", |_| " at no more than the default's cost");
        output.text(match winner {
            Some(winner) => format!("\nNearest to the polar factor{limit}: {}", winner.flags()),
            None => format!("\nAll diverge{limit}"),
        });
        if let [Some(own), Some(usual)] = [winner, default].map(|it| it?.distance) {
            let [own, usual] = [own, usual].map(|it| 100.0 * it);
            output.text(format!("It ends {own:.2}% away, and the default {usual:.2}%."));
        }
        Ok(lines)
    }

    fn ranked_row(&self, candidate: &Candidate, matrices: usize) -> Row {
        let percent = |it: Option<f64>| it.map_or("-".into(), |it| format!("{:.2}%", 100.0 * it));
        let remark = match candidate.diverged {
            0 => format!("furthest on {}", candidate.worst),
            count => format!("DIVERGED on {count} of {matrices}, first {}", candidate.worst),
        };
        let default = if candidate.default { " (the default)" } else { "" };
        Row::default()
            .text("table", self.label(&candidate.coefficients) + default)
            .number("steps", candidate.steps)
            .text("method", candidate.method)
            .text("operand", candidate.operand)
            .text("restarts", format!("{:?}", candidate.restarts))
            .fixed("GFLOP", candidate.gflop, (2.0 - candidate.gflop.log10().floor()) as usize)
            .number("mean distance", percent(candidate.distance))
            .number("largest", percent(candidate.worst_distance))
            .text("", remark)
    }
}

fn row(label: &str, record: &quality::Record, step: usize) -> Row {
    let value = |halves: usize| match &record.singular_values[step] {
        Some(all) => format!("{:.3e}", all[(all.len() - 1) * halves / 2]),
        None => "diverged".into(),
    };
    let ([table, method, operand], error) = match step {
        0 => (["input", "-", "-"], "-".into()),
        _ => (
            [label, record.method.name(), record.operand.name()],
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
