//! The `training` record: one optimizer on one model, from one seed.

use serde::Deserialize;

use super::{Amount, Bytes, Count, parse::ensure};

#[derive(Debug, Deserialize)]
pub struct Training {
    pub model: String,
    pub optimizer: String,
    pub seed: u64,
    pub steps: Count,
    /// `None` where it was not finite.
    loss: Vec<Option<f64>>,
    pub optimizer_ms: Amount,
    pub peak_bytes: Bytes,
}

impl Training {
    pub(super) fn check(&self) -> Result<(), String> {
        let (steps, found) = (self.steps.0, self.loss.len());
        let cause = format!("loss: expected {steps} entries (one for each step), found {found}");
        ensure(found == steps, cause)?;
        match self.loss.iter().position(|loss| loss.is_some_and(|it| it.abs() > 1e100)) {
            Some(place) => Err(format!("loss[{place}]: expected a number from -1e100 to 1e100")),
            None => Ok(()),
        }
    }

    pub fn is_ours(&self) -> bool {
        self.optimizer.starts_with("orthostep")
    }

    /// The losses before the first that was not finite.
    pub fn losses(&self) -> Vec<f64> {
        self.loss.iter().map_while(|&loss| loss).collect()
    }

    /// The first step, counted from 1, whose loss was not finite.
    pub fn diverged_at(&self) -> Option<usize> {
        self.loss.iter().position(Option::is_none).map(|place| place + 1)
    }

    /// Over the last tenth of the steps, because one batch's loss is mostly noise.
    pub fn final_loss(&self) -> Option<f64> {
        let (losses, steps) = (self.losses(), self.steps.0);
        losses.get(steps - steps.div_ceil(10)..steps).map(mean)
    }
}

/// Of one value or more.
pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}
