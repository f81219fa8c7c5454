//! Records of how right the numbers are: `parity` and `quality`.

use serde::Deserialize;

use super::{Count, parse::ensure};

#[derive(Debug, Deserialize)]
pub struct Parity {
    pub case: String,
    pub model: String,
    pub layout: String,
    pub ranks: Count,
    pub backend: String,
    pub transport: String,
    pub simulated: bool,
    pub against: String,
    pub steps: Count,
    pub equal: bool,
    pub digest: String,
}

impl Parity {
    pub fn short_digest(&self) -> String {
        self.digest.chars().take(8).collect()
    }
}

/// Numbers here have no upper limit, because an iteration that blows up is worth a picture.
#[derive(Debug, Deserialize)]
pub struct Quality {
    pub input: String,
    shape: [Count; 2],
    coefficients: String,
    method: String,
    operand: String,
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

    /// The first iteration whose result was not finite.
    pub fn diverged_at(&self) -> Option<usize> {
        (0..=self.error.len()).find(|&iteration| {
            self.spectrum(iteration).is_none() || self.error[..iteration].contains(&None)
        })
    }

    /// The smallest and largest singular value, and the error, at the end.
    pub fn outcome(&self) -> Option<[f64; 3]> {
        let last = self.spectrum(self.error.len()).filter(|_| self.diverged_at().is_none())?;
        let extreme = |pick| last.iter().copied().reduce(pick);
        let [least, most] = [f64::min as fn(f64, f64) -> f64, f64::max].map(extreme);
        Some([least?, most?, (*self.error.last()?)?])
    }
}
