//! One step of Muon or AdamW on one whole tensor.

use std::ops::Range;

use ndarray::{ArrayD, ArrayViewD, Zip};

use crate::tensor_core::TensorCore;
use crate::variants::{Stream, hyperball};
use crate::{Bands, Format, Iteration, Split, Variants, orthogonalize_on};

/// Whether a gradient may be used: no NaN, and nothing above `limit` in size.
pub fn guard(gradient: ArrayViewD<f32>, limit: f32) -> bool {
    gradient.iter().all(|g| g.abs() <= limit)
}

/// A weight, with its f32 master copy if it has one.
#[derive(Clone, Debug)]
pub struct Weight {
    /// The values that the model sees.
    pub values: ArrayD<f32>,
    /// Their type.
    pub format: Format,
    /// The values that the step works on, if they are not those.
    pub master: Option<ArrayD<f32>>,
}

impl Weight {
    /// Replaces each element by a function of it and of the same element of `other`.
    pub(crate) fn change<T: Copy>(&mut self, other: &ArrayD<T>, new: impl Fn(f32, T) -> f32) {
        let format = self.format;
        let values = Zip::from(&mut self.values).and(other);
        match &mut self.master {
            None => values.for_each(|w, &x| *w = format.round(new(*w, x))),
            Some(master) => values.and(master).for_each(|w, &x, master| {
                *master = Format::F32.round(new(*master, x));
                *w = format.round(*master);
            }),
        }
    }

    /// Replaces each element by a function of its index in the tensor and of itself.
    fn step(&mut self, variants: &Variants, number: u64, new: impl Fn(usize, f32) -> f32) {
        let stored_as = if self.master.is_some() { Format::F32 } else { self.format };
        let round = variants.rounding(number, Stream::Weight, stored_as);
        self.change(&indices(self.values.shape()), |w, at| round(at, new(at, w)));
    }
}

/// Each element's index in a row-major tensor.
fn indices(shape: &[usize]) -> ArrayD<usize> {
    let all = (0..shape.iter().product()).collect();
    ArrayD::from_shape_vec(shape, all).expect("sizes agree")
}

/// What a step depends on, beyond its rule and its tensors.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub tensor_core: TensorCore,
    pub variants: &'a Variants,
    /// 1 on the tensor's first step.
    pub number: u64,
}

/// How a tensor is cut into matrices.
#[derive(Clone, Debug, Default)]
pub struct Matrices {
    /// The last two axes are the matrix. Otherwise it is (first axis, the rest).
    pub stack: bool,
    /// If not empty, each such matrix is cut again into pieces of this many rows.
    pub fused_rows: Vec<usize>,
}

impl Matrices {
    /// Each matrix's elements in the row-major tensor, with its rows and columns.
    pub fn cut(&self, shape: &[usize]) -> Vec<(Range<usize>, (usize, usize))> {
        let (batch, matrix) = shape.split_at(if self.stack { shape.len() - 2 } else { 0 });
        let columns: usize = matrix[1..].iter().product();
        let pieces = if self.fused_rows.is_empty() { &matrix[..1] } else { &self.fused_rows };
        let mut end = 0;
        let every_piece = (0..batch.iter().product()).flat_map(|_: usize| pieces);
        every_piece
            .map(|&rows| {
                end += rows * columns;
                (end - rows * columns..end, (rows, columns))
            })
            .collect()
    }
}

impl From<&Matrices> for Split {
    fn from(Matrices { stack, fused_rows }: &Matrices) -> Self {
        let bands =
            if fused_rows.is_empty() { Bands::Whole } else { Bands::InTurn(fused_rows.clone()) };
        Self { stack: *stack, transposed: false, columns: false, bands }
    }
}

/// The size of an update, from its matrix's r rows and c columns.
#[derive(Clone, Copy, Debug)]
pub enum Scale {
    /// 0.2·√max(r, c)
    MatchAdamW,
    /// √max(1, r/c)
    Original,
    /// √max(r, c)
    Spectral,
    /// √(r/c)
    Ratio,
}

impl Scale {
    pub(crate) fn of(self, (rows, columns): (usize, usize)) -> f64 {
        let (r, c) = (rows as f64, columns as f64);
        match self {
            Self::MatchAdamW => 0.2 * r.max(c).sqrt(),
            Self::Original => (r / c).max(1.0).sqrt(),
            Self::Spectral => r.max(c).sqrt(),
            Self::Ratio => (r / c).sqrt(),
        }
    }
}

/// The numbers that fix a Muon step.
#[derive(Clone, Debug)]
pub struct Muon {
    /// The learning rate.
    pub lr: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// The momentum factor.
    pub mu: f64,
    /// Momentum is an average of gradients, not their sum.
    pub average: bool,
    /// The direction looks one step ahead.
    pub nesterov: bool,
    /// The type that momentum is stored in.
    pub momentum_format: Format,
    /// The size of the update.
    pub scale: Scale,
    /// The iteration.
    pub iteration: Iteration,
}

impl Muon {
    /// The largest gradient that the [`guard`] lets through.
    pub const GUARD_LIMIT: f32 = 1e30;

    /// Updates one tensor and its momentum, as Hopper does. [`State`](crate::State) can follow others.
    ///
    /// # Panics
    /// If the shapes differ, or `matrices` does not fit them.
    pub fn step(
        &self,
        matrices: &Matrices,
        weight: &mut Weight,
        momentum: &mut ArrayD<f32>,
        gradient: ArrayViewD<f32>,
    ) {
        let covered = matrices.cut(gradient.shape()).last().map_or(0, |last| last.0.end);
        assert_eq!(covered, gradient.len(), "matrices fit");
        let variants = &Variants::default();
        let context = Context { tensor_core: TensorCore::Hopper, variants, number: 1 };
        self.step_split(context, &matrices.into(), weight, (momentum, &mut []), gradient);
    }

    /// `v` is NorMuon's, for one matrix after another.
    pub(crate) fn step_split(
        &self,
        Context { tensor_core, variants, number }: Context,
        split: &Split,
        weight: &mut Weight,
        (momentum, mut v): (&mut ArrayD<f32>, &mut [f32]),
        gradient: ArrayViewD<f32>,
    ) {
        let mu = self.mu as f32;
        let gain = if self.average { (1.0 - self.mu) as f32 } else { 1.0 };
        let round = variants.rounding(number, Stream::Momentum, self.momentum_format);
        let indices = indices(gradient.shape());
        let each = Zip::from(momentum).and(&gradient).and(&indices);
        let direction = each.map_collect(|stored, &g, &at| {
            let m = mu.mul_add(*stored, gain * g);
            *stored = self.momentum_format.round(round(at, m));
            if self.nesterov { mu.mul_add(m, gain * g) } else { m }
        });
        let direction: Vec<f32> = direction.iter().copied().collect();

        let old: Vec<f32> = weight.values.iter().copied().collect();
        let mut updates = vec![(f32::NAN, f32::NAN, f32::NAN); direction.len()];
        for piece in split.pieces(gradient.shape()) {
            let d = piece.mapv(|at| direction[at]);
            let mut u = orthogonalize_on(tensor_core, d.view(), &self.iteration);
            if let Some(normuon) = variants.normuon {
                let own = v.split_off_mut(..u.len_of(normuon.axis(u.dim())));
                normuon.apply(&mut u, own.expect("v fits"), self.iteration.operand);
            }
            let (decay, rate) = if variants.hyperball {
                hyperball(self.lr, piece.mapv(|at| old[at]).view(), u.view())
            } else {
                let rate = self.lr * self.scale.of(piece.dim());
                ((1.0 - self.lr * self.weight_decay) as f32, rate as f32)
            };
            Zip::from(&piece).and(&u).for_each(|&at, &u| updates[at] = (decay, rate, u));
        }
        weight.step(variants, number, |at, w| {
            let (decay, rate, u) = updates[at];
            (-rate).mul_add(u, variants.decayed(w, decay, u))
        });
    }
}

/// The numbers that fix an AdamW step.
#[derive(Clone, Debug)]
pub struct AdamW {
    /// The learning rate.
    pub lr: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// The factors of the two moments.
    pub betas: (f64, f64),
    /// Added to the denominator.
    pub eps: f64,
}

impl AdamW {
    /// The largest gradient that the [`guard`] lets through. Its square must stay finite.
    pub const GUARD_LIMIT: f32 = 1e18;

    /// Updates one tensor and its f32 moments. `number` is 1 on the tensor's first step.
    ///
    /// # Panics
    /// If the shapes differ.
    pub fn step(
        &self,
        number: u64,
        weight: &mut Weight,
        (momentum, variance): (&mut ArrayD<f32>, &mut ArrayD<f32>),
        gradient: ArrayViewD<f32>,
    ) {
        self.step_with(&Variants::default(), number, weight, (momentum, variance), gradient);
    }

    pub(crate) fn step_with(
        &self,
        variants: &Variants,
        number: u64,
        weight: &mut Weight,
        (momentum, variance): (&mut ArrayD<f32>, &mut ArrayD<f32>),
        gradient: ArrayViewD<f32>,
    ) {
        let (beta1, beta2) = self.betas;
        let (gain1, gain2) = ((1.0 - beta1) as f32, (1.0 - beta2) as f32);
        let rate = (self.lr / (1.0 - power(beta1, number))) as f32;
        let correction = (1.0 - power(beta2, number)).sqrt() as f32;
        let decay = (1.0 - self.lr * self.weight_decay) as f32;

        let updates = Zip::from(momentum).and(variance).and(&gradient).map_collect(|m, v, &g| {
            *m = Format::F32.round(gain1.mul_add(g - *m, *m));
            *v = Format::F32.round((gain2 * g).mul_add(g, beta2 as f32 * *v));
            (*m, *m / (v.sqrt() / correction + self.eps as f32))
        });
        let updates: Vec<(f32, f32)> = updates.iter().copied().collect();
        weight.step(variants, number, |at, w| {
            let (m, u) = updates[at];
            (-rate).mul_add(u, variants.decayed(w, decay, m))
        });
    }
}

/// Square and multiply from the highest bit, since `pow` differs between platforms.
fn power(base: f64, exponent: u64) -> f64 {
    if exponent == 0 {
        return 1.0;
    }
    let half = power(base, exponent / 2);
    if exponent % 2 == 1 { half * half * base } else { half * half }
}
