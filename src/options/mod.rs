//! What the caller chooses. [`Options`] fix the bits of a step; [`Settings`] say how it is run.

mod dtype;
mod iteration;
mod named;
mod settings;
mod tensor_core;

pub use dtype::DType;
pub use iteration::{Coefficients, Iteration, Method};
pub(crate) use named::named;
pub(crate) use settings::MIN_STAGING_BYTES;
pub use settings::{Mode, Offload, ProductKernel, Settings};
pub use tensor_core::TensorCore;

use crate::Result;
use crate::error::require;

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
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdamW {
    /// `None` takes the group's.
    pub lr: Option<f64>,
    /// `None` takes the group's.
    pub weight_decay: Option<f64>,
    /// The factors of the two moments.
    pub betas: (f64, f64),
    /// Added to the denominator.
    pub eps: f64,
}

/// The options of one group of tensors. Start from a [`Preset`] and change what you need.
#[derive(Clone, Debug, PartialEq)]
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
    pub iteration: Iteration,
    /// The options of tensors that go to AdamW.
    pub adamw: AdamW,
    /// f32 or bf16, for Muon's momentum. AdamW's moments are always f32.
    pub momentum_type: DType,
    /// Whether bf16 weights get an f32 master copy.
    pub master_weights: bool,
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
        }
    }

    /// The rate and the decay of the group's AdamW tensors.
    pub(crate) fn adamw_lr_and_decay(&self) -> (f64, f64) {
        (self.adamw.lr.unwrap_or(self.lr), self.adamw.weight_decay.unwrap_or(self.weight_decay))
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
        for (name, value) in [("momentum", self.momentum), ("beta1", beta1), ("beta2", beta2)] {
            require(name, value, (0.0..1.0).contains(&value), "at least 0 and below 1")?;
        }
        // With no eps, an element whose gradient has always been zero would divide zero by zero.
        let eps = self.adamw.eps;
        require("AdamW eps", eps, eps > 0.0 && (eps as f32).is_normal(), "finite and above 0")?;
        let dtype = self.momentum_type;
        require("momentum type", dtype, dtype != DType::F16, "f32 or bf16")?;
        self.iteration.validate()
    }
}
