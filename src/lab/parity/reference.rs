//! Runs a problem on the oracle, exactly or in f64. This only translates options into its numbers.

use std::collections::BTreeMap;

use ndarray::{ArrayD, ArrayView2};
use orthostep_oracle::{self as oracle, Format, truth};
use rayon::prelude::*;

use super::{Array, Ending, Entry, Problem, TensorState, stored};
use crate::{DType, Heads, Iteration, Method, MomentumForm, Options, Result, Route, Scale};

/// The weights and state that every backend and layout must end with.
pub fn run(problem: &Problem, guard: bool) -> Result<Ending> {
    let entries = &problem.model.tensors;
    let mut saved = problem.resume.is_some().then(|| stored::read_whole(problem)).transpose()?;
    let start = |entry: &Entry| match saved.as_mut().and_then(|saved| saved.remove(&entry.name)) {
        Some(state) => Ok(Tracked::resumed(&state)),
        None => Tracked::new(problem, entry),
    };
    let mut tensors = entries.iter().map(start).collect::<Result<Vec<_>>>()?;
    let mut skipped = Vec::new();
    for (number, step) in problem.steps.iter().enumerate() {
        step.options.iter().try_for_each(Options::validate)?;
        let gradient = |entry| Ok(problem.gradient(number, entry)?.map(|array| array.to_ndarray()));
        let gradients = entries.iter().map(gradient).collect::<Result<Vec<_>>>()?;
        let layers =
            problem.clip.iter().flat_map(|clip| &clip.layers).zip(step.logits.iter().flatten());

        let unusable =
            entries.iter().zip(&gradients).filter(|_| guard).find(|(entry, gradient)| {
                let limit = if entry.route == Route::AdamW {
                    oracle::AdamW::GUARD_LIMIT
                } else {
                    oracle::Muon::GUARD_LIMIT
                };
                gradient.as_ref().is_some_and(|gradient| !oracle::guard(gradient.view(), limit))
            });
        let overflowed =
            layers.clone().find(|(_, logits)| !logits.iter().all(|&logit| logit < f32::INFINITY));
        let bad = unusable
            .map(|(entry, _)| &entry.name)
            .or(overflowed.map(|(layer, _)| &layer.query.tensor));
        skipped.push(bad.cloned());
        if bad.is_some() {
            continue;
        }

        (&mut tensors, entries, &gradients).into_par_iter().for_each(
            |(tensor, entry, gradient)| {
                gradient
                    .iter()
                    .for_each(|gradient| tensor.step(entry, &step.options[entry.group], gradient));
            },
        );
        for (layer, logits) in layers {
            let threshold = problem.clip.as_ref().map_or(f64::INFINITY, |clip| clip.threshold);
            let (query, key) = oracle::qk_clip(heads(layer.heads.clone()), logits, threshold);
            for (rows, factors) in [(&layer.query, query), (&layer.key, key)] {
                let index = entries.iter().position(|entry| entry.name == rows.tensor);
                if let Some(index) = index.filter(|&index| gradients[index].is_some()) {
                    tensors[index].weight.scale_rows(rows.first_row, &factors);
                }
            }
        }
    }
    let finish = |(entry, tensor): (&Entry, Tracked)| (entry.name.clone(), tensor.finish(entry));
    let tensors = entries.iter().zip(tensors).map(finish).collect();
    let ending = Ending { tensors, skipped, ..Ending::default() };
    if guard && problem.save.is_some() {
        ending.check_finite(problem)?;
    }
    stored::write_whole(problem, &ending).map(|()| ending)
}

struct Tracked {
    weight: oracle::Weight,
    momentum: ArrayD<f32>,
    momentum_type: DType,
    variance: Option<ArrayD<f32>>,
    steps: u64,
}

impl Tracked {
    fn new(problem: &Problem, entry: &Entry) -> Result<Self> {
        let (options, values) =
            (&problem.options()[entry.group], problem.weight(entry)?.to_ndarray());
        let has_master = options.master_weights && entry.dtype != DType::F32;
        let (adamw, zeros) = (entry.route == Route::AdamW, ArrayD::zeros(entry.shape.as_slice()));
        Ok(Self {
            weight: oracle::Weight {
                master: has_master.then(|| values.clone()),
                values,
                format: format(entry.dtype),
            },
            variance: adamw.then(|| zeros.clone()),
            momentum: zeros,
            momentum_type: if adamw { DType::F32 } else { options.momentum_type },
            steps: 0,
        })
    }

    fn resumed(state: &TensorState) -> Self {
        let [master, variance] =
            [&state.master, &state.variance].map(|array| array.as_ref().map(Array::to_ndarray));
        Self {
            weight: oracle::Weight {
                master,
                values: state.weight.to_ndarray(),
                format: format(state.weight.dtype),
            },
            variance,
            momentum: state.momentum.to_ndarray(),
            momentum_type: state.momentum.dtype,
            steps: state.steps,
        }
    }

    fn step(&mut self, entry: &Entry, options: &Options, gradient: &ArrayD<f32>) {
        self.steps += 1;
        let Self { weight, momentum, variance, steps, .. } = self;
        match variance {
            Some(variance) => {
                adamw(options).step(*steps, weight, (momentum, variance), gradient.view())
            }
            None => muon(options).step(&matrices(&entry.route), weight, momentum, gradient.view()),
        }
    }

    fn finish(self, entry: &Entry) -> TensorState {
        let f32_array = |values: ArrayD<f32>| Array::from_ndarray(DType::F32, &values);
        TensorState {
            weight: Array::from_ndarray(entry.dtype, &self.weight.values),
            master: self.weight.master.map(f32_array),
            momentum: Array::from_ndarray(self.momentum_type, &self.momentum),
            variance: self.variance.map(f32_array),
            steps: self.steps,
        }
    }
}

/// One tensor's weight in f64, with no guard and no clip.
pub struct Truth {
    pub weight: ArrayD<f64>,
    /// The size of its summed updates: of how far it is from where decay alone would have left it.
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
    let of_tensor = |entry: &Entry| {
        let widen = |array: Array| array.to_ndarray().mapv(f64::from);
        let mut weight = widen(problem.weight(entry)?);
        let [mut momentum, mut variance] = [(); 2].map(|()| ArrayD::zeros(entry.shape.as_slice()));
        let (mut decayed, mut taken) = (weight.clone(), 0);
        for (number, step) in problem.steps.iter().enumerate() {
            let Some(gradient) = problem.gradient(number, entry)?.map(widen) else { continue };
            let options = &step.options[entry.group];
            taken += 1;
            let (lr, weight_decay) = if entry.route == Route::AdamW {
                truth::adamw(
                    &adamw(options),
                    taken,
                    &mut weight,
                    (&mut momentum, &mut variance),
                    gradient.view(),
                );
                options.adamw_lr_and_decay()
            } else {
                truth::muon(
                    &muon(options),
                    &matrices(&entry.route),
                    &mut weight,
                    &mut momentum,
                    gradient.view(),
                );
                (options.lr, options.weight_decay)
            };
            decayed *= 1.0 - lr * weight_decay;
        }
        let movement = truth::norm((&weight - &decayed).view());
        Ok((entry.name.clone(), Truth { weight, movement }))
    };
    problem.model.tensors.par_iter().map(of_tensor).collect()
}

/// What [`crate::Orthogonalizer`] must write to an f32 output.
pub fn orthogonalize(name: &str, input: &Array, options: &Iteration) -> Result<Array> {
    options.validate()?;
    let (values, mut output) = (input.values(), Vec::new());
    for matrix in Route::Stack.matrices(name, &input.shape)? {
        let d = ArrayView2::from_shape((matrix.rows, matrix.columns), &values[matrix.elements()]);
        let d = d.map_err(|error| crate::Error::tensor(name, error))?;
        output.extend(&oracle::orthogonalize(d, &iteration(options)));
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

pub(super) fn iteration(options: &Iteration) -> oracle::Iteration {
    oracle::Iteration {
        coefficients: options.rows(),
        restarts: options.segments().iter().skip(1).map(|segment| segment.start).collect(),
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

fn adamw(options: &Options) -> oracle::AdamW {
    let (lr, weight_decay) = options.adamw_lr_and_decay();
    oracle::AdamW { lr, weight_decay, betas: options.adamw.betas, eps: options.adamw.eps }
}

fn matrices(route: &Route) -> oracle::Matrices {
    oracle::Matrices {
        stack: route.is_stack(),
        fused_rows: route.fused_rows().unwrap_or_default().into(),
    }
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
