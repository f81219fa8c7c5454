//! Options as a manifest has them. This is a type of its own, so that a change to [`Options`] cannot
//! change the format unnoticed.

use serde::{Deserialize, Serialize};

use crate::{AdamW, DType, Iteration, Method, MomentumForm, Options, Result, Scale};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedOptions {
    lr: f64,
    weight_decay: f64,
    momentum: f64,
    momentum_form: MomentumForm,
    nesterov: bool,
    scale: Scale,
    coefficients: String,
    ns_steps: usize,
    restarts: Option<Vec<usize>>,
    method: Method,
    operand: DType,
    eps: f64,
    adamw_lr: Option<f64>,
    adamw_weight_decay: Option<f64>,
    adamw_betas: (f64, f64),
    adamw_eps: f64,
    momentum_type: DType,
    master_weights: bool,
}

impl SavedOptions {
    pub fn of(options: &Options) -> Self {
        let Options { iteration, adamw, .. } = options;
        Self {
            lr: options.lr,
            weight_decay: options.weight_decay,
            momentum: options.momentum,
            momentum_form: options.momentum_form,
            nesterov: options.nesterov,
            scale: options.scale,
            coefficients: iteration.coefficients.to_string(),
            ns_steps: iteration.steps,
            restarts: iteration.restarts.clone(),
            method: iteration.method,
            operand: iteration.operand,
            eps: iteration.eps,
            adamw_lr: adamw.lr,
            adamw_weight_decay: adamw.weight_decay,
            adamw_betas: adamw.betas,
            adamw_eps: adamw.eps,
            momentum_type: options.momentum_type,
            master_weights: options.master_weights,
        }
    }

    pub fn to_options(&self) -> Result<Options> {
        let options = Options {
            lr: self.lr,
            weight_decay: self.weight_decay,
            momentum: self.momentum,
            momentum_form: self.momentum_form,
            nesterov: self.nesterov,
            scale: self.scale,
            iteration: Iteration {
                coefficients: self.coefficients.parse()?,
                steps: self.ns_steps,
                restarts: self.restarts.clone(),
                method: self.method,
                operand: self.operand,
                eps: self.eps,
            },
            adamw: AdamW {
                lr: self.adamw_lr,
                weight_decay: self.adamw_weight_decay,
                betas: self.adamw_betas,
                eps: self.adamw_eps,
            },
            momentum_type: self.momentum_type,
            master_weights: self.master_weights,
        };
        options.validate().map(|()| options)
    }
}
