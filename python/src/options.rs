//! Options and settings, under the names that parameter groups give them.

use std::path::PathBuf;

use orthostep::{Coefficients, Error, Options, Scale, Settings};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde_json::Map;

use crate::error::OrRaise;

/// PyTorch names the classic table by its numbers. As a custom table it would restart otherwise.
const CLASSIC: (f64, f64, f64) = (3.4445, -4.7750, 2.0315);
const MATCH_ADAMW: &str = "match_rms_adamw";

#[derive(FromPyObject)]
enum Table {
    Name(String),
    Row([f64; 3]),
    Rows(Vec<[f64; 3]>),
}

/// What a group says of the arithmetic.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct GroupOptions {
    lr: f64,
    weight_decay: f64,
    momentum: f64,
    momentum_form: String,
    nesterov: bool,
    adjust_lr_fn: String,
    ns_coefficients: Table,
    ns_steps: i64,
    ns_method: String,
    ns_restarts: Option<Vec<usize>>,
    ns_operand: Option<String>,
    eps: f64,
    adamw_betas: [f64; 2],
    adamw_eps: f64,
    momentum_dtype: String,
    master_weights: bool,
    /// A JSON object of the options that have the library's own names.
    rules: String,
}

impl GroupOptions {
    pub fn parse(self) -> Result<Options, Error> {
        self.translate().and_then(|options| options.validate().map(|()| options))
    }

    /// Leaves it to the caller to check that the values are in range.
    pub fn translate(self) -> Result<Options, Error> {
        let refuse = |name: &str, reason| Error::Option { name: name.into(), reason };
        let mut options = defaults_with(&self.rules)?;
        options.lr = self.lr;
        options.weight_decay = self.weight_decay;
        options.momentum = self.momentum;
        options.momentum_form = self.momentum_form.parse()?;
        options.nesterov = self.nesterov;
        options.scale = match self.adjust_lr_fn.as_str() {
            MATCH_ADAMW => Scale::MatchAdamW,
            "spectral_unclamped" => Scale::Ratio,
            name => name.parse().map_err(|_| {
                let choices = "original, match_rms_adamw, spectral, ratio, spectral_unclamped";
                refuse("adjust_lr_fn", format!("'{name}' is not one of {choices}"))
            })?,
        };
        options.iteration.coefficients = match self.ns_coefficients {
            Table::Name(name) => name.parse()?,
            Table::Row(row) if row == <[f64; 3]>::from(CLASSIC) => Coefficients::Classic,
            Table::Row(row) => Coefficients::Custom(vec![row]),
            Table::Rows(rows) => Coefficients::Custom(rows),
        };
        let steps = self.ns_steps.try_into().ok().filter(|steps| (1..=100).contains(steps));
        options.iteration.steps = steps.ok_or_else(|| {
            refuse("ns_steps", format!("must be from 1 to 100, not {}", self.ns_steps))
        })?;
        options.iteration.method = self.ns_method.parse()?;
        options.iteration.restarts = self.ns_restarts;
        if let Some(name) = self.ns_operand {
            let unknown = |_| refuse("ns_operand", format!("must be f16 or bf16, not {name}"));
            options.iteration.operand = name.parse().map_err(unknown)?;
        }
        options.iteration.eps = self.eps;
        options.adamw.betas = self.adamw_betas.into();
        options.adamw.eps = self.adamw_eps;
        options.momentum_type = self.momentum_dtype.parse()?;
        options.master_weights = self.master_weights;
        Ok(options)
    }
}

/// Sets one option at a time, so that an error can name it.
fn defaults_with(rules: &str) -> Result<Options, Error> {
    let refuse = |name: &str, error: serde_json::Error| Error::Option {
        name: name.into(),
        reason: error.to_string(),
    };
    let rules: Map<_, _> = serde_json::from_str(rules).map_err(|error| refuse("rules", error))?;
    rules.into_iter().try_fold(Options::default(), |options, (name, value)| {
        let changed = serde_json::to_value(options).and_then(|mut fields| {
            fields[&name] = value;
            serde_json::from_value(fields)
        });
        changed.map_err(|error| refuse(&name, error))
    })
}

/// Raises if a group's options cannot be used.
#[pyfunction]
pub fn check_options(options: GroupOptions) -> PyResult<()> {
    options.parse().map(drop).or_raise()
}

/// The (a, b, c) of each step of a group's iteration, and its eps.
#[pyfunction]
pub fn iteration(options: GroupOptions) -> PyResult<(Vec<[f64; 3]>, f64)> {
    options.parse().map(|it| (it.iteration.rows(), it.iteration.eps)).or_raise()
}

/// A preset's defaults for a group.
#[pyfunction]
pub fn preset<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyDict>> {
    let (options, group) = (Options::preset(name.parse().or_raise()?), PyDict::new(py));
    let (iteration, scale) = (&options.iteration, options.scale);
    group.set_item("lr", options.lr)?;
    group.set_item("weight_decay", options.weight_decay)?;
    group.set_item("momentum", options.momentum)?;
    group.set_item("momentum_form", options.momentum_form.name())?;
    group.set_item("nesterov", options.nesterov)?;
    group.set_item(
        "adjust_lr_fn",
        if scale == Scale::MatchAdamW { MATCH_ADAMW } else { scale.name() },
    )?;
    match &iteration.coefficients {
        Coefficients::Classic => group.set_item("ns_coefficients", CLASSIC)?,
        named => group.set_item("ns_coefficients", named.to_string())?,
    }
    group.set_item("ns_steps", iteration.steps)?;
    group.set_item("ns_method", iteration.method.name())?;
    group.set_item("eps", iteration.eps)?;
    group.set_item("adamw_betas", options.adamw.betas)?;
    group.set_item("adamw_eps", options.adamw.eps)?;
    Ok(group)
}

/// How a step is run.
#[derive(FromPyObject)]
pub struct RunSettings {
    workspace_bytes: Option<usize>,
    guard: bool,
    mode: String,
    chunk_size: Option<usize>,
    warmup_step: Option<usize>,
    offload: String,
    staging_bytes: Option<usize>,
    tuning: Option<PathBuf>,
    kernel_dir: Option<PathBuf>,
    inexact: bool,
    pub capturable: bool,
}

impl RunSettings {
    pub fn parse(self) -> Result<Settings, Error> {
        let mut settings = Settings::default();
        settings.workspace_bytes = self.workspace_bytes.unwrap_or(settings.workspace_bytes);
        settings.guard = self.guard;
        settings.mode = self.mode.parse()?;
        settings.chunk_size = self.chunk_size;
        settings.warmup_step = self.warmup_step;
        settings.offload = self.offload.parse()?;
        settings.staging_bytes = self.staging_bytes;
        settings.tuning = self.tuning;
        settings.kernel_dir = self.kernel_dir;
        settings.inexact = self.inexact;
        // PyTorch cannot report every write to a weight, such as one through `.data` or a shard.
        settings.follow_weights = true;
        Ok(settings)
    }
}
