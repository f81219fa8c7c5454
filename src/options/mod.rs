//! What the caller chooses. [`Options`] fix the bits of a step; [`Settings`] say how it is run.

mod dtype;
mod iteration;
mod named;
mod settings;
mod tensor_core;

use serde::{Deserialize, Serialize};

pub use dtype::DType;
pub use iteration::{Coefficients, Iteration, Method};
pub(crate) use named::named;
pub(crate) use settings::MIN_STAGING_BYTES;
pub use settings::{Mode, Offload, ProductKernel, Settings};
pub use tensor_core::TensorCore;

use crate::error::require;
use crate::{Error, Result};

named! {
    /// Another library's rule and defaults. The rounding is always orthostep's.
    "preset", enum Preset {
        /// Motif's rule.
        Default = "default",
        /// `torch.optim.Muon`.
        Torch = "torch",
        /// Keller Jordan's Muon.
        Keller = "keller",
        /// Moonshot's Moonlight.
        Moonlight = "moonlight",
        /// NVIDIA NeMo.
        Nemo = "nemo",
    }
}

named! {
    /// How gradients enter the momentum.
    "momentum form", enum MomentumForm {
        /// m = mu·m + g
        Sum = "sum",
        /// m = mu·m + (1 - mu)·g
        Average = "average",
    }
}

named! {
    /// The size of an update, from its whole matrix's r rows and c columns.
    "scale", enum Scale {
        /// 0.2·√max(r, c), about the size of an AdamW update.
        MatchAdamW = "match-adamw",
        /// √max(1, r/c)
        Original = "original",
        /// √max(r, c)
        Spectral = "spectral",
        /// √(r/c)
        Ratio = "ratio",
    }
}

named! {
    /// The lines of a matrix that NorMuon keeps a running size for.
    "normuon axis", enum NorMuonAxis {
        /// Its rows, which are the outputs.
        Rows = "rows",
        /// Its rows if there are at least as many as columns, and else its columns.
        Long = "long",
    }
}

impl Scale {
    pub(crate) fn of(self, rows: usize, columns: usize) -> f64 {
        let (long, ratio) = (rows.max(columns) as f64, rows as f64 / columns as f64);
        match self {
            Self::MatchAdamW => 0.2 * long.sqrt(),
            Self::Original => ratio.max(1.0).sqrt(),
            Self::Spectral => long.sqrt(),
            Self::Ratio => ratio.sqrt(),
        }
    }
}

/// The options of a group's AdamW tensors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AdamW {
    /// `None` takes the group's.
    #[serde(rename = "adamw_lr")]
    pub lr: Option<f64>,
    /// `None` takes the group's.
    #[serde(rename = "adamw_weight_decay")]
    pub weight_decay: Option<f64>,
    /// The factors of the two moments.
    #[serde(rename = "adamw_betas")]
    pub betas: (f64, f64),
    /// Added to the denominator.
    #[serde(rename = "adamw_eps")]
    pub eps: f64,
}

/// The options of one group of tensors. Start from a [`Preset`] and change what you need.
///
/// They are serialised as a checkpoint has them. One that was saved before an option existed gets
/// that option's default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Options {
    /// The learning rate.
    pub lr: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// The momentum factor, mu.
    pub momentum: f64,
    /// How gradients enter the momentum.
    pub momentum_form: MomentumForm,
    /// Whether the direction looks one step ahead.
    pub nesterov: bool,
    /// The size of an update.
    pub scale: Scale,
    /// How matrices are orthogonalised.
    #[serde(flatten)]
    pub iteration: Iteration,
    /// The options of tensors that go to AdamW.
    #[serde(flatten)]
    pub adamw: AdamW,
    /// f32 or bf16, for Muon's momentum. AdamW's moments are always f32.
    pub momentum_type: DType,
    /// Whether bf16 weights get an f32 master copy.
    pub master_weights: bool,
    /// NorMuon: each row of an update is divided by its running size, and the update keeps its norm.
    pub normuon: bool,
    /// The factor of that running size.
    pub normuon_beta2: f64,
    /// Whether those are rows, or lines along the longer side.
    pub normuon_axis: NorMuonAxis,
    /// Whether decay is left out where the update moves a weight away from zero.
    pub cautious_weight_decay: bool,
    /// Hyperball: each matrix keeps its norm, and moves by `lr` times that. It takes the place of
    /// `scale` and `weight_decay`, but for AdamW's tensors. A matrix of zeros never moves.
    pub hyperball: bool,
    /// Whether bf16 momentum, and bf16 weights with no master copy, are rounded up or down at random
    /// so that small changes add up.
    pub stochastic_rounding: bool,
    /// With a tensor's name and step count, this fixes those roundings.
    pub rounding_seed: u64,
    /// Scales the group's gradients down as they are read, if their norm is above this. The norm is
    /// that of all the groups that have this option, on all ranks, and of the guard group's too.
    pub max_grad_norm: Option<f64>,
}

impl Default for Options {
    fn default() -> Self {
        Self::preset(Preset::Default)
    }
}

impl Options {
    /// A preset's rule and defaults.
    pub fn preset(preset: Preset) -> Self {
        use Coefficients::{Classic, Quintic};
        use MomentumForm::{Average, Sum};
        let (momentum_form, nesterov, coefficients, scale, eps, lr, weight_decay) = match preset {
            Preset::Default => (Sum, true, Quintic, Scale::MatchAdamW, 1e-15, 1e-3, 0.1),
            Preset::Torch => (Average, true, Classic, Scale::Original, 1e-7, 1e-3, 0.1),
            Preset::Keller => (Average, true, Classic, Scale::Original, 1e-7, 0.02, 0.0),
            Preset::Moonlight => (Sum, true, Classic, Scale::MatchAdamW, 1e-7, 1e-3, 0.1),
            Preset::Nemo => (Average, false, Quintic, Scale::Spectral, 1e-15, 3e-4, 0.01),
        };
        Self {
            lr,
            weight_decay,
            momentum: 0.95,
            momentum_form,
            nesterov,
            scale,
            iteration: Iteration { coefficients, eps, ..Iteration::default() },
            adamw: AdamW { lr: None, weight_decay: None, betas: (0.9, 0.95), eps: 1e-8 },
            momentum_type: DType::F32,
            master_weights: false,
            normuon: false,
            normuon_beta2: 0.95,
            normuon_axis: NorMuonAxis::Rows,
            cautious_weight_decay: false,
            hyperball: false,
            stochastic_rounding: false,
            rounding_seed: 0,
            max_grad_norm: None,
        }
    }

    /// The rate and the decay of the group's AdamW tensors.
    pub(crate) fn adamw_lr_and_decay(&self) -> (f64, f64) {
        (self.adamw.lr.unwrap_or(self.lr), self.adamw.weight_decay.unwrap_or(self.weight_decay))
    }

    /// These options, but with those of `other` that decide which state there is. They are fixed when
    /// an optimizer is built.
    pub(crate) fn with_state_of(self, other: &Self) -> Self {
        let Self { momentum_type, master_weights, normuon, .. } = *other;
        let normuon_axis = if normuon { other.normuon_axis } else { self.normuon_axis };
        Self { momentum_type, master_weights, normuon, normuon_axis, ..self }
    }

    /// Refuses a change to any of those.
    pub(crate) fn require_state_of(&self, old: &Self) -> Result<()> {
        if self.clone().with_state_of(old) == *self {
            return Ok(());
        }
        let names = "momentum type, master weights, normuon and its axis";
        Err(Error::option(names, "they are fixed when the optimizer is built"))
    }

    /// These options, with what a preset sets. Types, the other rules and clipping are not among that.
    pub(crate) fn with_preset(self, preset: Preset) -> Self {
        let own = Self::preset(preset);
        Self {
            lr: own.lr,
            weight_decay: own.weight_decay,
            momentum: own.momentum,
            momentum_form: own.momentum_form,
            nesterov: own.nesterov,
            scale: own.scale,
            iteration: own.iteration,
            adamw: own.adamw,
            ..self
        }
    }

    /// Says whether an optimizer would take them.
    pub fn validate(&self) -> Result<()> {
        let (adamw_lr, adamw_decay) = self.adamw_lr_and_decay();
        let own = [("lr", self.lr), ("weight decay", self.weight_decay)];
        let adamw = [("AdamW lr", adamw_lr), ("AdamW weight decay", adamw_decay)];
        for (name, value) in [own, adamw].concat() {
            let holds = value >= 0.0 && (value as f32).is_finite();
            require(name, value, holds, "finite and at least 0")?;
        }
        let (beta1, beta2) = self.adamw.betas;
        let muon = [("momentum", self.momentum), ("normuon_beta2", self.normuon_beta2)];
        for (name, value) in [muon, [("beta1", beta1), ("beta2", beta2)]].concat() {
            require(name, value, (0.0..1.0).contains(&value), "at least 0 and below 1")?;
        }
        // With no eps, an element whose gradient has always been zero would divide zero by zero.
        let eps = self.adamw.eps;
        require("AdamW eps", eps, eps > 0.0 && (eps as f32).is_normal(), "finite and above 0")?;
        let dtype = self.momentum_type;
        require("momentum type", dtype, dtype != DType::F16, "f32 or bf16")?;
        let max_norm = self.max_grad_norm.unwrap_or(1.0);
        require(
            "max_grad_norm",
            max_norm,
            max_norm > 0.0 && max_norm.is_finite(),
            "finite and above 0",
        )?;
        if self.cautious_weight_decay && self.hyperball {
            let reason = "it cannot go with hyperball, which has no weight decay";
            return Err(Error::option("cautious_weight_decay", reason));
        }
        if self.stochastic_rounding && self.master_weights && dtype == DType::F32 {
            let reason = "with master_weights and f32 momentum, it would have nothing to round";
            return Err(Error::option("stochastic_rounding", reason));
        }
        self.iteration.validate()
    }
}
