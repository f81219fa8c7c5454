//! The `quality` record: one iteration on one matrix, step by step.

use serde::Deserialize;

use super::{Count, parse::ensure};

/// Numbers here have no upper limit, because an iteration that blows up is worth a picture.
#[derive(Debug, Deserialize)]
pub struct Quality {
    pub input: String,
    shape: [Count; 2],
    pub coefficients: String,
    pub method: String,
    pub operand: String,
    pub singular_values: Vec<Option<Vec<Option<f64>>>>,
    pub error: Vec<Option<f64>>,
}

impl Quality {
    pub(super) fn check(&self) -> Result<(), String> {
        let (spectra, errors) = (self.singular_values.len(), self.error.len());
        let cause = format!(
            "singular_values: expected {} entries (the input, and one for each error), found \
             {spectra}",
            errors + 1
        );
        ensure(spectra == errors + 1, cause)?;
        let mut values = self.singular_values.iter().flatten().flatten().flatten();
        ensure(values.all(|&value| value >= 0.0), "singular_values: found a negative number")?;
        ensure(self.error.iter().flatten().all(|&e| e >= 0.0), "error: found a negative number")
    }

    pub fn size(&self) -> String {
        format!("{} × {}", self.shape[0].0, self.shape[1].0)
    }

    pub fn setting(&self) -> String {
        format!("{}, {}, {}", self.coefficients, self.method, self.operand)
    }

    /// The singular values after `iteration`, if all are finite.
    pub fn spectrum(&self, iteration: usize) -> Option<Vec<f64>> {
        self.singular_values.get(iteration)?.as_ref()?.iter().copied().collect()
    }

    /// From the polar factor after `iteration`: the root mean square of singular value less 1.
    pub fn distance_after(&self, iteration: usize) -> Option<f64> {
        let values = self.spectrum(iteration)?;
        let root = (values.len() as f64).sqrt();
        let parts = values.iter().map(|value| (value - 1.0).abs() / root);
        parts.reduce(f64::hypot).map(|distance| distance.min(f64::MAX))
    }

    /// From the polar factor at the end, unless it diverged.
    pub fn distance(&self) -> Option<f64> {
        self.outcome().and(self.distance_after(self.error.len()))
    }

    /// The first iteration whose result was not finite. Or else the last, if that is further from
    /// the polar factor than a matrix of zeros, which is 1 away.
    pub fn diverged_at(&self) -> Option<usize> {
        let last = self.error.len();
        // The slack is for rounding, since a matrix of zeros has not diverged.
        let blew_up = self.distance_after(last).is_some_and(|distance| distance > 1.001);
        let lost = |&it: &usize| self.spectrum(it).is_none() || self.error[..it].contains(&None);
        (0..=last).find(lost).or((blew_up && last > 0).then_some(last))
    }

    /// The smallest and largest singular value, and the error, at the end.
    pub fn outcome(&self) -> Option<[f64; 3]> {
        let last = self.spectrum(self.error.len()).filter(|_| self.diverged_at().is_none())?;
        let extreme = |pick| last.iter().copied().reduce(pick);
        let [least, most] = [f64::min as fn(f64, f64) -> f64, f64::max].map(extreme);
        Some([least?, most?, (*self.error.last()?)?])
    }
}
