//! AdamW, for the tensors that are not matrices. One kernel takes the whole step.

use super::declaration::{Direction, Rule, StateBuffer};
use crate::op::{AdamWScalars, AdamWStep, Role, StepScalars, Work};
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
    scalars,
    before_iteration,
    after_iteration: |_| Vec::new(),
};

fn scalars(options: &Options, step: u64) -> StepScalars {
    let ((lr, weight_decay), (beta1, beta2)) = (options.adamw_lr_and_decay(), options.adamw.betas);
    // By squaring, from the highest bit, because `pow` differs between platforms.
    let bias = |beta: f64| {
        let bits = (0..=step.ilog2()).rev().map(|bit| step >> bit & 1 == 1);
        1.0 - bits.fold(1.0, |power, set| if set { power * power * beta } else { power * power })
    };
    let own = AdamWScalars {
        beta1: beta1 as f32,
        gain1: (1.0 - beta1) as f32,
        unused: 0,
        beta2: beta2 as f32,
        gain2: (1.0 - beta2) as f32,
        correction: bias(beta2).sqrt() as f32,
        eps: options.adamw.eps as f32,
    };
    StepScalars::new(lr / bias(beta1), 1.0 - lr * weight_decay, GUARD_LIMIT, own)
}

fn before_iteration(shards: Vec<Direction>) -> Vec<Work> {
    let item = |Direction { span, .. }| AdamWStep { span, moments: [MOMENTUM, VARIANCE] };
    vec![Work::AdamW(shards.into_iter().map(item).collect())]
}
