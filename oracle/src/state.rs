//! One tensor over many steps: its weight and the state that its rule keeps.

use ndarray::{ArrayD, ArrayViewD};

use crate::step::Context;
use crate::tensor_core::TensorCore;
use crate::{AdamW, Format, Muon, NorMuon, Split, Variants, Weight, guard};

/// The rule that steps a tensor.
#[derive(Clone, Debug)]
pub enum Rule {
    /// Muon, on each of these matrices.
    Muon(Muon, Split),
    /// AdamW.
    AdamW(AdamW),
}

impl Rule {
    /// Whether the [`guard`] lets this gradient through.
    pub fn accepts(&self, gradient: ArrayViewD<f32>) -> bool {
        match self {
            Self::Muon(..) => guard(gradient, Muon::GUARD_LIMIT),
            Self::AdamW(_) => guard(gradient, AdamW::GUARD_LIMIT),
        }
    }
}

/// All that a step reads and writes, apart from the gradient.
#[derive(Clone, Debug)]
pub struct State {
    /// The weight.
    pub weight: Weight,
    /// The steps taken so far.
    pub steps: u64,
    /// Whose rounding its products follow. It starts as Hopper.
    pub tensor_core: TensorCore,
    momentum: ArrayD<f32>,
    momentum_format: Format,
    /// AdamW's or NorMuon's v, with its name in a checkpoint.
    variance: Option<(&'static str, ArrayD<f32>)>,
}

impl State {
    /// The state before the first step. `master_weights` gives a weight narrower than f32 a master
    /// copy.
    pub fn new(rule: &Rule, values: ArrayD<f32>, format: Format, master_weights: bool) -> Self {
        let momentum = ArrayD::zeros(values.raw_dim());
        let (momentum_format, variance) = match rule {
            Rule::Muon(muon, _) => (muon.momentum_format, None),
            Rule::AdamW(_) => (Format::F32, Some(("variance", momentum.clone()))),
        };
        let master = (master_weights && format != Format::F32).then(|| values.clone());
        let weight = Weight { values, format, master };
        let tensor_core = TensorCore::Hopper;
        Self { weight, steps: 0, tensor_core, momentum, momentum_format, variance }
    }

    /// Adds NorMuon's v, which has the axes of a stack and then one for all the rows of a stored
    /// matrix. An AdamW tensor is left as it is.
    pub fn with_normuon(self, rule: &Rule, normuon: NorMuon) -> Self {
        let Rule::Muon(_, split) = rule else { return self };
        let shape = self.weight.values.shape();
        let stack = &shape[..if split.stack { shape.len() - 2 } else { 0 }];
        let all: usize = split.pieces(shape).map(|it| it.len_of(normuon.axis(it.dim()))).sum();
        let lines = all.checked_div(stack.iter().product()).unwrap_or(0);
        let name = if normuon.long { "variance_long" } else { "variance_rows" };
        Self { variance: Some((name, ArrayD::zeros([stack, &[lines]].concat()))), ..self }
    }

    /// Takes one step.
    ///
    /// # Panics
    /// If the state was made for another kind of rule, or the gradient has another shape.
    pub fn step(&mut self, rule: &Rule, gradient: ArrayViewD<f32>) {
        self.step_with(rule, &Variants::default(), gradient);
    }

    /// [`Self::step`], with variants. NorMuon needs a state from [`Self::with_normuon`].
    pub fn step_with(&mut self, rule: &Rule, variants: &Variants, gradient: ArrayViewD<f32>) {
        self.steps += 1;
        let Self { weight, steps, tensor_core, momentum, variance, .. } = self;
        let variance = variance.as_mut().map(|(_, values)| values);
        match rule {
            Rule::Muon(muon, split) => {
                let context = Context { tensor_core: *tensor_core, variants, number: *steps };
                let v = variance.and_then(ArrayD::as_slice_mut).unwrap_or_default();
                muon.step_split(context, split, weight, (momentum, v), gradient)
            }
            Rule::AdamW(adamw) => {
                let variance = variance.expect("the state is AdamW's");
                adamw.step_with(variants, *steps, weight, (momentum, variance), gradient);
            }
        }
    }

    /// Every buffer but the weight, with its name in a checkpoint and its storage type.
    pub fn buffers(&mut self) -> Vec<(&'static str, Format, &mut ArrayD<f32>)> {
        let mut buffers = vec![("momentum", self.momentum_format, &mut self.momentum)];
        buffers.extend(self.variance.as_mut().map(|(name, values)| (*name, Format::F32, values)));
        buffers.extend(self.weight.master.as_mut().map(|values| ("master", Format::F32, values)));
        buffers
    }
}
