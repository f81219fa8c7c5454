//! AdamW, for the tensors that are not matrices. One kernel takes the whole step.

use super::declaration::{Direction, Rule, StateBuffer};
use crate::op::{AdamWScalars, AdamWStep, Rates, Role, StepScalars, Work};
use crate::{DType, Options};

const MOMENTUM: Role = Role::State(0);
const VARIANCE: Role = Role::State(1);
/// Lower than Muon's, because the gradient is squared.
const GUARD_LIMIT: f32 = 1e18;

pub(super) static RULE: Rule = Rule {
    state: &[
        StateBuffer::per_element("momentum", MOMENTUM, |_| DType::F32),
        StateBuffer::per_element("variance", VARIANCE, |_| DType::F32),
    ],
    rates,
    scalars,
    before_iteration,
    after_iteration: |_| Vec::new(),
};

fn rates(options: &Options) -> Rates {
    let ((lr, weight_decay), (beta1, beta2)) = (options.adamw_lr_and_decay(), options.adamw.betas);
    let correction_word =
        (std::mem::offset_of!(AdamWScalars, correction) / size_of::<u32>()) as u64;
    Rates { lr, weight_decay, beta1, beta2, correction_word }
}

fn scalars(options: &Options, step: u64) -> StepScalars {
    let (beta1, beta2) = options.adamw.betas;
    let own = AdamWScalars {
        beta1: beta1 as f32,
        gain1: (1.0 - beta1) as f32,
        unused: 0,
        beta2: beta2 as f32,
        gain2: (1.0 - beta2) as f32,
        // `Rates::write` fills this in.
        correction: 0.0,
        eps: options.adamw.eps as f32,
    };
    StepScalars::new(rates(options), step, GUARD_LIMIT, own)
}

fn before_iteration(shards: Vec<Direction>) -> Vec<Work> {
    let item = |Direction { span, .. }| AdamWStep { span, moments: [MOMENTUM, VARIANCE] };
    vec![Work::AdamW(shards.into_iter().map(item).collect())]
}
