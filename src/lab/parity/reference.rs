//! Runs a problem on the oracle, exactly or in f64. Only the user's own choices are passed on:
//! anything that the engine derived from them would bring the engine's faults into the reference.

use std::collections::BTreeMap;

use ndarray::{ArrayD, ArrayView2};
use orthostep_oracle::{self as oracle, Format, truth};
use rayon::prelude::*;

use super::oracle_checkpoint;
use crate::inspect::{Cut, parts};
use crate::lab::model::{Array, Entry, Problem, RunResult, TensorState};
use crate::{
    Coefficients, DType, Error, Heads, Iteration, Method, MomentumForm, NorMuonAxis, Options,
    Result, Scale, Split, TensorCore,
};

/// [`run_on`] Hopper.
pub fn run(problem: &Problem, guard: bool) -> Result<RunResult> {
    run_on(TensorCore::Hopper, problem, guard)
}

/// The weights and state that every backend and layout must end with, on these tensor cores.
pub fn run_on(tensor_core: TensorCore, problem: &Problem, guard: bool) -> Result<RunResult> {
    let entries = &problem.model.tensors;
    let start = |entry: &Entry| {
        let (options, values) = (&problem.options()[entry.group], problem.weight(entry)?);
        let (rule, format) = (rule(entry, options), format(entry.dtype));
        let mut state =
            oracle::State::new(&rule, values.to_ndarray(), format, options.master_weights);
        state.tensor_core = tensor_core.model();
        Ok(variants(entry, options)
            .normuon
            .into_iter()
            .fold(state, |it, own| it.with_normuon(&rule, own)))
    };
    let mut states = entries.iter().map(start).collect::<Result<Vec<_>>>()?;
    if let Some(folder) = &problem.resume {
        oracle_checkpoint::load(folder, entries, &mut states)?;
    }
    let take_step = |number| step(problem, number, guard, &mut states);
    let steps = (0..problem.steps.len()).map(take_step);
    let (skipped, grad_norms) = steps.collect::<Result<_>>()?;
    let finish = |(entry, state): (&Entry, _)| (entry.name.clone(), to_arrays(state));
    let tensors = entries.iter().zip(states).map(finish).collect();
    let result = RunResult { tensors, skipped, grad_norms, ..RunResult::default() };
    if guard && problem.save.is_some() {
        result.check_finite(problem)?;
    }
    oracle_checkpoint::save(problem, &result, tensor_core).map(|()| result)
}

/// Returns the tensor that made the guard skip the step, if one did, and the gradients' norm.
fn step(
    problem: &Problem,
    number: usize,
    guard: bool,
    states: &mut [oracle::State],
) -> Result<(Option<String>, Option<f64>)> {
    let (entries, step) = (&problem.model.tensors, &problem.steps[number]);
    step.options.iter().try_for_each(Options::validate)?;
    let gradient = |entry| Ok(problem.gradient(number, entry)?.map(|array| array.to_ndarray()));
    let gradients = entries.iter().map(gradient).collect::<Result<Vec<_>>>()?;
    let rule_of = |entry: &Entry| rule(entry, &step.options[entry.group]);
    let layers =
        problem.clip.iter().flat_map(|clip| &clip.layers).zip(step.logits.iter().flatten());
    let max_norm = |entry: &Entry| step.options[entry.group].max_grad_norm;
    let clipped = entries.iter().zip(&gradients).filter(|(entry, _)| max_norm(entry).is_some());
    let values = clipped.flat_map(|(_, gradient)| gradient.iter().flatten().copied());
    let clips = step.options.iter().any(|options| options.max_grad_norm.is_some());
    let norm = clips.then(|| oracle::gradient_norm(values));

    for (entry, gradient) in entries.iter().zip(&gradients).filter(|_| guard) {
        if gradient.as_ref().is_some_and(|gradient| !rule_of(entry).accepts(gradient.view())) {
            return Ok((Some(entry.name.clone()), norm));
        }
    }
    for (layer, logits) in layers.clone() {
        if !logits.iter().all(|&logit| logit < f32::INFINITY) {
            return Ok((Some(layer.query.tensor.clone()), norm));
        }
    }

    (&mut *states, entries, &gradients).into_par_iter().for_each(|(state, entry, gradient)| {
        let factor =
            max_norm(entry).zip(norm).map_or(1.0, |(max, norm)| oracle::clip_factor(max, norm));
        let variants = variants(entry, &step.options[entry.group]);
        gradient
            .iter()
            .for_each(|it| state.step_with(&rule_of(entry), &variants, (it * factor).view()));
    });
    for (layer, logits) in layers {
        let threshold = problem.clip.as_ref().map_or(f64::INFINITY, |clip| clip.threshold);
        let (query, key) = oracle::qk_clip(heads(layer.heads.clone()), logits, threshold);
        for (rows, factors) in [(&layer.query, query), (&layer.key, key)] {
            let index = entries.iter().position(|entry| entry.name == rows.tensor);
            if let Some(index) = index.filter(|&index| gradients[index].is_some()) {
                states[index].weight.scale_rows(rows.first_row, &factors);
            }
        }
    }
    Ok((None, norm))
}

fn to_arrays(mut state: oracle::State) -> TensorState {
    let array = |format, values: &ArrayD<f32>| match format {
        Format::F32 => Array::from_ndarray(DType::F32, values),
        Format::Bf16 => Array::from_ndarray(DType::Bf16, values),
        Format::F16 => Array::from_ndarray(DType::F16, values),
    };
    let (weight, steps) = (array(state.weight.format, &state.weight.values), state.steps);
    let buffers = state.buffers().into_iter();
    let buffers = buffers.map(|(name, format, values)| (name.into(), array(format, values)));
    TensorState { weight, buffers: buffers.collect(), steps }
}

/// One tensor's weight in f64, with no guard and no QK-clip.
pub struct Truth {
    pub weight: ArrayD<f64>,
    /// The norm of its summed updates, without weight decay.
    pub movement: f64,
}

impl Truth {
    /// The distance between two versions of the weight, relative to its movement.
    pub fn distance(&self, a: &ArrayD<f64>, b: &ArrayD<f64>) -> f64 {
        truth::norm((a - b).view()) / self.movement.max(f64::MIN_POSITIVE)
    }

    pub fn error_of(&self, weight: &Array) -> f64 {
        self.distance(&weight.to_ndarray().mapv(f64::from), &self.weight)
    }
}

pub fn truth(problem: &Problem) -> Result<BTreeMap<String, Truth>> {
    let widen = |array: Array| array.to_ndarray().mapv(f64::from);
    let mut squares = vec![0.0; problem.steps.len()];
    for (number, step) in problem.steps.iter().enumerate() {
        let entries = problem.model.tensors.iter();
        for entry in entries.filter(|entry| step.options[entry.group].max_grad_norm.is_some()) {
            squares[number] +=
                problem.gradient(number, entry)?.map_or(0.0, |it| widen(it).pow2().sum());
        }
    }
    let of_tensor = |entry: &Entry| {
        let mut state = truth::State::new(widen(problem.weight(entry)?));
        for (number, step) in problem.steps.iter().enumerate() {
            let Some(gradient) = problem.gradient(number, entry)?.map(widen) else { continue };
            let (options, norm) = (&step.options[entry.group], f64::sqrt(squares[number]));
            let factor = options.max_grad_norm.map_or(1.0, |max| (max / (norm + 1e-6)).min(1.0));
            state.step_with(
                &rule(entry, options),
                &variants(entry, options),
                (gradient * factor).view(),
            );
        }
        Ok((entry.name.clone(), Truth { movement: state.movement(), weight: state.weight }))
    };
    problem.model.tensors.par_iter().map(of_tensor).collect()
}

/// What [`crate::Orthogonalizer`] must write to an f32 output, on these tensor cores.
pub fn orthogonalize(
    tensor_core: TensorCore,
    name: &str,
    input: &Array,
    options: &Iteration,
) -> Result<Array> {
    options.validate()?;
    let (values, mut output) = (input.values(), Vec::new());
    if input.shape.len() < 2 {
        return Err(Error::tensor(name, "a matrix needs two or more axes"));
    }
    let stack = oracle::Matrices { stack: true, fused_rows: Vec::new() };
    let matrices = if values.is_empty() { Vec::new() } else { stack.cut(&input.shape) };
    for (elements, size) in matrices {
        let d = ArrayView2::from_shape(size, &values[elements]);
        let d = d.map_err(|error| Error::tensor(name, error))?;
        output.extend(&oracle::orthogonalize_on(tensor_core.model(), d, &iteration(options)));
    }
    Ok(Array::from_values(DType::F32, &input.shape, &output))
}

fn format(dtype: DType) -> Format {
    match dtype {
        DType::F32 => Format::F32,
        DType::Bf16 => Format::Bf16,
        DType::F16 => Format::F16,
    }
}

pub(crate) fn iteration(options: &Iteration) -> oracle::Iteration {
    let table = match &options.coefficients {
        Coefficients::Classic => oracle::Table::Classic,
        Coefficients::Quintic => oracle::Table::Quintic,
        Coefficients::PolarExpress => oracle::Table::PolarExpress,
        Coefficients::Custom(rows) => oracle::Table::Custom(rows.clone()),
    };
    oracle::Iteration {
        coefficients: table.rows(options.steps),
        restarts: options.restarts.clone().unwrap_or_else(|| table.default_restarts(options.steps)),
        method: match options.method {
            Method::Auto => oracle::Method::Auto,
            Method::Standard => oracle::Method::Standard,
            Method::Gram => oracle::Method::Gram,
        },
        operand: format(options.operand),
        eps: options.eps,
    }
}

fn muon(options: &Options) -> oracle::Muon {
    oracle::Muon {
        lr: options.lr,
        weight_decay: options.weight_decay,
        mu: options.momentum,
        average: options.momentum_form == MomentumForm::Average,
        nesterov: options.nesterov,
        momentum_format: format(options.momentum_type),
        scale: match options.scale {
            Scale::MatchAdamW => oracle::Scale::MatchAdamW,
            Scale::Original => oracle::Scale::Original,
            Scale::Spectral => oracle::Scale::Spectral,
            Scale::Ratio => oracle::Scale::Ratio,
        },
        iteration: iteration(&options.iteration),
    }
}

fn rule(entry: &Entry, options: &Options) -> oracle::Rule {
    let Some(Split { stack, transposed, columns, cut }) = entry.route.split() else {
        return oracle::Rule::AdamW(adamw(options));
    };
    let bands = match cut {
        Cut::Whole => oracle::Bands::Whole,
        Cut::Sizes(sizes) | Cut::Interleaved(sizes) => oracle::Bands::InTurn(sizes),
        Cut::Blocks(size) => oracle::Bands::Blocks(size),
    };
    oracle::Rule::Muon(muon(options), oracle::Split { stack, transposed, columns, bands })
}

fn variants(entry: &Entry, options: &Options) -> oracle::Variants {
    let (beta2, long) = (options.normuon_beta2, options.normuon_axis == NorMuonAxis::Long);
    let mut variants = oracle::Variants::default();
    variants.normuon = options.normuon.then_some(oracle::NorMuon { beta2, long });
    (variants.cautious, variants.hyperball) = (options.cautious_weight_decay, options.hyperball);
    variants.stochastic =
        options.stochastic_rounding.then(|| (options.rounding_seed, parts(&entry.name).join(".")));
    variants
}

fn adamw(options: &Options) -> oracle::AdamW {
    let lr = options.adamw.lr.unwrap_or(options.lr);
    let weight_decay = options.adamw.weight_decay.unwrap_or(options.weight_decay);
    oracle::AdamW { lr, weight_decay, betas: options.adamw.betas, eps: options.adamw.eps }
}

fn heads(heads: Heads) -> oracle::Heads {
    match heads {
        Heads::Grouped { key_heads, rows, .. } => oracle::Heads::Grouped { key_heads, rows },
        Heads::Latent { plain_rows, rotary_rows, value_rows, .. } => {
            oracle::Heads::Latent { plain_rows, rotary_rows, value_rows }
        }
        Heads::Listed { query, key, rows } => oracle::Heads::Listed { query, key, rows },
    }
}
