//! The same mathematics in f64 with no rounding steps, to measure error against.

use ndarray::parallel::prelude::*;
use ndarray::{Array2, ArrayD, ArrayView2, ArrayViewD, Axis, Dimension, Zip};

use crate::{AdamW, Iteration, Matrices, Muon, Rule, Split};

/// Normalises and iterates. Both methods are this polynomial, so only the table and eps matter.
pub fn orthogonalize(d: ArrayView2<f64>, iteration: &Iteration) -> Array2<f64> {
    iteration.coefficients.iter().fold(normalise(d, iteration.eps), |x, &row| step(x.view(), row))
}

/// d / max(‖d‖, eps)
pub fn normalise(d: ArrayView2<f64>, eps: f64) -> Array2<f64> {
    &d / norm(d).max(eps).max(f64::MIN_POSITIVE)
}

/// One Newton-Schulz step.
pub fn step(x: ArrayView2<f64>, [a, b, c]: [f64; 3]) -> Array2<f64> {
    if x.nrows() > x.ncols() {
        return step(x.t(), [a, b, c]).reversed_axes();
    }
    let r = product(x, x.t());
    a * &x + product((b * &r + c * product(r.view(), r.view())).view(), x)
}

/// A·B, on all threads.
pub fn product(a: ArrayView2<f64>, b: ArrayView2<f64>) -> Array2<f64> {
    const ROWS: usize = 64;
    let mut d = Array2::zeros((a.nrows(), b.ncols()));
    let parts: Vec<_> =
        d.axis_chunks_iter_mut(Axis(0), ROWS).zip(a.axis_chunks_iter(Axis(0), ROWS)).collect();
    parts.into_par_iter().for_each(|(mut d, a)| d.assign(&a.dot(&b)));
    d
}

/// [`Muon::step`], unrounded.
///
/// # Panics
/// If the shapes differ.
pub fn muon(
    muon: &Muon,
    matrices: &Matrices,
    weight: &mut ArrayD<f64>,
    momentum: &mut ArrayD<f64>,
    gradient: ArrayViewD<f64>,
) {
    muon_split(muon, &matrices.into(), weight, momentum, gradient);
}

fn muon_split(
    muon: &Muon,
    split: &Split,
    weight: &mut ArrayD<f64>,
    momentum: &mut ArrayD<f64>,
    gradient: ArrayViewD<f64>,
) {
    let taken = &gradient * if muon.average { 1.0 - muon.mu } else { 1.0 };
    *momentum = muon.mu * &*momentum + &taken;
    let direction = if muon.nesterov { muon.mu * &*momentum + &taken } else { momentum.clone() };
    let direction: Vec<f64> = direction.iter().copied().collect();

    let mut update = vec![f64::NAN; direction.len()];
    for piece in split.pieces(gradient.shape()) {
        let u = orthogonalize(piece.mapv(|at| direction[at]).view(), &muon.iteration);
        let scale = muon.scale.of(piece.dim());
        Zip::from(&piece).and(&u).for_each(|&at, u| update[at] = scale * u);
    }
    let update = ArrayD::from_shape_vec(gradient.shape(), update).expect("sizes agree");
    *weight = (1.0 - muon.lr * muon.weight_decay) * &*weight - muon.lr * update;
}

/// [`AdamW::step`], unrounded.
///
/// # Panics
/// If the shapes differ.
pub fn adamw(
    adamw: &AdamW,
    number: u64,
    weight: &mut ArrayD<f64>,
    (momentum, variance): (&mut ArrayD<f64>, &mut ArrayD<f64>),
    gradient: ArrayViewD<f64>,
) {
    let (beta1, beta2) = adamw.betas;
    let [bias1, bias2] = [beta1, beta2].map(|beta| 1.0 - beta.powf(number as f64));
    Zip::from(weight).and(momentum).and(variance).and(&gradient).for_each(|w, m, v, &g| {
        *m = beta1 * *m + (1.0 - beta1) * g;
        *v = beta2 * *v + (1.0 - beta2) * g * g;
        let update = *m / bias1 / ((*v / bias2).sqrt() + adamw.eps);
        *w = (1.0 - adamw.lr * adamw.weight_decay) * *w - adamw.lr * update;
    });
}

/// The Frobenius norm.
pub fn norm<D: Dimension>(x: ndarray::ArrayView<f64, D>) -> f64 {
    x.iter().map(|x| x * x).sum::<f64>().sqrt()
}

/// [`crate::State`], unrounded.
#[derive(Clone, Debug)]
pub struct State {
    /// The weight.
    pub weight: ArrayD<f64>,
    /// Where weight decay alone would have left it.
    decayed: ArrayD<f64>,
    momentum: ArrayD<f64>,
    variance: ArrayD<f64>,
    steps: u64,
}

impl State {
    /// The state before the first step.
    pub fn new(weight: ArrayD<f64>) -> Self {
        let zeros = ArrayD::zeros(weight.raw_dim());
        Self { decayed: weight.clone(), weight, momentum: zeros.clone(), variance: zeros, steps: 0 }
    }

    /// Takes one step.
    pub fn step(&mut self, rule: &Rule, gradient: ArrayViewD<f64>) {
        self.steps += 1;
        let Self { weight, decayed, momentum, variance, steps } = self;
        match rule {
            Rule::Muon(rule, split) => {
                muon_split(rule, split, weight, momentum, gradient);
                *decayed *= 1.0 - rule.lr * rule.weight_decay;
            }
            Rule::AdamW(rule) => {
                adamw(rule, *steps, weight, (momentum, variance), gradient);
                *decayed *= 1.0 - rule.lr * rule.weight_decay;
            }
        }
    }

    /// The norm of the summed updates, which leaves weight decay out.
    pub fn movement(&self) -> f64 {
        norm((&self.weight - &self.decayed).view())
    }
}
