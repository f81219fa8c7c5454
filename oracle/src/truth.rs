//! The same mathematics in f64 with no rounding steps, to measure error against.

use ndarray::parallel::prelude::*;
use ndarray::{Array1, Array2, ArrayD, ArrayView2, ArrayViewD, Axis, Dimension, Zip};

use crate::variants::EPS;
use crate::{AdamW, Iteration, Matrices, Muon, NorMuon, Rule, Split, Variants};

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
    let state = (momentum, &mut Vec::new());
    muon_split(muon, &Variants::default(), &matrices.into(), weight, state, gradient);
}

/// Returns what each element was multiplied by, apart from the update.
fn muon_split(
    muon: &Muon,
    variants: &Variants,
    split: &Split,
    weight: &mut ArrayD<f64>,
    (momentum, variances): (&mut ArrayD<f64>, &mut Vec<Array1<f64>>),
    gradient: ArrayViewD<f64>,
) -> ArrayD<f64> {
    let taken = &gradient * if muon.average { 1.0 - muon.mu } else { 1.0 };
    *momentum = muon.mu * &*momentum + &taken;
    let direction = if muon.nesterov { muon.mu * &*momentum + &taken } else { momentum.clone() };
    let [direction, old] = [&direction, &*weight].map(|it| Vec::from_iter(it.iter().copied()));

    let (mut update, mut kept) = (vec![f64::NAN; old.len()], vec![1.0; old.len()]);
    for (index, piece) in split.pieces(gradient.shape()).enumerate() {
        let mut u = orthogonalize(piece.mapv(|at| direction[at]).view(), &muon.iteration);
        if let Some(options) = variants.normuon {
            if variances.len() == index {
                variances.push(Array1::zeros(u.len_of(options.axis(u.dim()))));
            }
            u = normuon(options, &u, &mut variances[index]);
        }
        if variants.hyperball {
            let w = piece.mapv(|at| old[at]);
            let radius = norm(w.view());
            let moved = &w - muon.lr * radius / norm(u.view()).max(EPS) * &u;
            let change = &w - radius / norm(moved.view()).max(EPS) * &moved;
            Zip::from(&piece).and(&change).for_each(|&at, &change| update[at] = change);
            continue;
        }
        let scale = muon.scale.of(piece.dim());
        Zip::from(&piece).and(&u).for_each(|&at, u| {
            let decays = !variants.cautious || u * old[at] >= 0.0;
            kept[at] = if decays { 1.0 - muon.lr * muon.weight_decay } else { 1.0 };
            update[at] = muon.lr * (scale * u);
        });
    }
    let [update, kept] =
        [update, kept].map(|it| ArrayD::from_shape_vec(gradient.shape(), it).expect("sizes agree"));
    *weight = &kept * &*weight - update;
    kept
}

fn normuon(options: NorMuon, u: &Array2<f64>, v: &mut Array1<f64>) -> Array2<f64> {
    let across = Axis(1 - options.axis(u.dim()).0);
    let q = (u * u).mean_axis(across).expect("a matrix is not empty");
    *v = options.beta2 * &*v + (1.0 - options.beta2) * q;
    let n = u / &v.mapv(|v| v.sqrt() + EPS).insert_axis(across);
    norm(u.view()) / norm(n.view()).max(f64::MIN_POSITIVE) * n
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
    cautious_adamw(adamw, false, number, weight, (momentum, variance), gradient);
}

/// Returns what each element was multiplied by, apart from the update.
fn cautious_adamw(
    adamw: &AdamW,
    cautious: bool,
    number: u64,
    weight: &mut ArrayD<f64>,
    (momentum, variance): (&mut ArrayD<f64>, &mut ArrayD<f64>),
    gradient: ArrayViewD<f64>,
) -> ArrayD<f64> {
    let (beta1, beta2) = adamw.betas;
    let [bias1, bias2] = [beta1, beta2].map(|beta| 1.0 - beta.powf(number as f64));
    Zip::from(weight).and(momentum).and(variance).and(&gradient).map_collect(|w, m, v, &g| {
        *m = beta1 * *m + (1.0 - beta1) * g;
        *v = beta2 * *v + (1.0 - beta2) * g * g;
        let update = *m / bias1 / ((*v / bias2).sqrt() + adamw.eps);
        let decays = !cautious || *m * *w >= 0.0;
        let kept = if decays { 1.0 - adamw.lr * adamw.weight_decay } else { 1.0 };
        *w = kept * *w - adamw.lr * update;
        kept
    })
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
    /// NorMuon's, for each matrix.
    variances: Vec<Array1<f64>>,
    steps: u64,
}

impl State {
    /// The state before the first step.
    pub fn new(weight: ArrayD<f64>) -> Self {
        let zeros = ArrayD::zeros(weight.raw_dim());
        let (decayed, momentum) = (weight.clone(), zeros.clone());
        Self { decayed, weight, momentum, variance: zeros, variances: Vec::new(), steps: 0 }
    }

    /// Takes one step.
    pub fn step(&mut self, rule: &Rule, gradient: ArrayViewD<f64>) {
        self.step_with(rule, &Variants::default(), gradient);
    }

    /// Takes one step with variants, of which stochastic rounding has no effect here.
    pub fn step_with(&mut self, rule: &Rule, variants: &Variants, gradient: ArrayViewD<f64>) {
        self.steps += 1;
        let Self { weight, decayed, momentum, variance, variances, steps } = self;
        *decayed *= &match rule {
            Rule::Muon(rule, split) => {
                muon_split(rule, variants, split, weight, (momentum, variances), gradient)
            }
            Rule::AdamW(rule) => {
                let moments = (momentum, variance);
                cautious_adamw(rule, variants.cautious, *steps, weight, moments, gradient)
            }
        };
    }

    /// The norm of the summed updates, which leaves weight decay out.
    pub fn movement(&self) -> f64 {
        norm((&self.weight - &self.decayed).view())
    }
}
