//! One tensor over many steps: its weight and the state that its rule keeps.

use ndarray::{ArrayD, ArrayViewD};

use crate::tensor_core::TensorCore;
use crate::{AdamW, Format, Muon, Split, Weight, guard};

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
    variance: Option<ArrayD<f32>>,
}

impl State {
    /// The state before the first step. `master_weights` gives a weight narrower than f32 a master
    /// copy.
    pub fn new(rule: &Rule, values: ArrayD<f32>, format: Format, master_weights: bool) -> Self {
        let momentum = ArrayD::zeros(values.raw_dim());
        let (momentum_format, variance) = match rule {
            Rule::Muon(muon, _) => (muon.momentum_format, None),
            Rule::AdamW(_) => (Format::F32, Some(momentum.clone())),
        };
        let master = (master_weights && format != Format::F32).then(|| values.clone());
        let weight = Weight { values, format, master };
        let tensor_core = TensorCore::Hopper;
        Self { weight, steps: 0, tensor_core, momentum, momentum_format, variance }
    }

    /// Takes one step.
    ///
    /// # Panics
    /// If the state was made for another kind of rule, or the gradient has another shape.
    pub fn step(&mut self, rule: &Rule, gradient: ArrayViewD<f32>) {
        self.steps += 1;
        let Self { weight, steps, tensor_core, momentum, variance, .. } = self;
        match rule {
            Rule::Muon(muon, split) => {
                muon.step_split(*tensor_core, split, weight, momentum, gradient)
            }
            Rule::AdamW(adamw) => {
                let variance = variance.as_mut().expect("the state is AdamW's");
                adamw.step(*steps, weight, (momentum, variance), gradient);
            }
        }
    }

    /// Every buffer but the weight, with its name in a checkpoint and its storage type.
    pub fn buffers(&mut self) -> Vec<(&'static str, Format, &mut ArrayD<f32>)> {
        let mut buffers = vec![("momentum", self.momentum_format, &mut self.momentum)];
        buffers.extend(self.variance.as_mut().map(|values| ("variance", Format::F32, values)));
        buffers.extend(self.weight.master.as_mut().map(|values| ("master", Format::F32, values)));
        buffers
    }
}
