//! From options to the numbers that the kernels use. They are worked out in f64 and rounded once.

use crate::backend::Rates;
use crate::{MomentumForm, Options};

const MUON_GUARD_LIMIT: f32 = 1e30;
/// Lower, because AdamW squares the gradient.
const ADAMW_GUARD_LIMIT: f32 = 1e18;

pub(crate) fn muon(options: &Options) -> Rates {
    let average = options.momentum_form == MomentumForm::Average;
    Rates {
        lr: options.lr,
        decay: (1.0 - options.lr * options.weight_decay) as f32,
        guard_limit: MUON_GUARD_LIMIT,
        mu: options.momentum as f32,
        gain: if average { (1.0 - options.momentum) as f32 } else { 1.0 },
        nesterov: options.nesterov.into(),
        ..Rates::default()
    }
}

/// `number` is 1 on a tensor's first step.
pub(crate) fn adamw(options: &Options, number: u64) -> Rates {
    let ((lr, weight_decay), (beta1, beta2)) = (options.adamw_lr_and_decay(), options.adamw.betas);
    // By squaring, from the highest bit, because `pow` differs between platforms.
    let bias = |beta: f64| {
        let bits = (0..=number.ilog2()).rev().map(|bit| number >> bit & 1 == 1);
        1.0 - bits.fold(1.0, |power, set| if set { power * power * beta } else { power * power })
    };
    Rates {
        lr: lr / bias(beta1),
        decay: (1.0 - lr * weight_decay) as f32,
        guard_limit: ADAMW_GUARD_LIMIT,
        gain: (1.0 - beta1) as f32,
        beta2: beta2 as f32,
        gain2: (1.0 - beta2) as f32,
        correction: bias(beta2).sqrt() as f32,
        eps: options.adamw.eps as f32,
        ..Rates::default()
    }
}
