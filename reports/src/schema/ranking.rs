//! The `ranking` record: one candidate iteration over all the matrices of a file.

use serde::Deserialize;

use super::{Amount, Count, Distance, parse::ensure};
use crate::drawing::units::counted;

#[derive(Debug, Deserialize)]
pub struct Ranking {
    pub input: String,
    pub coefficients: String,
    steps: Count,
    method: String,
    operand: String,
    restarts: Vec<u32>,
    pub matrices: Count,
    pub gflop: Amount,
    /// May be `null` but not absent, so that a misspelt name does not pass for a divergence.
    #[serde(deserialize_with = "Option::deserialize")]
    distance: Option<Distance>,
    pub diverged: usize,
    pub default: bool,
    pub worst: Option<String>,
    pub worst_distance: Option<Distance>,
}

impl Ranking {
    pub(super) fn check(&self) -> Result<(), String> {
        ensure(self.gflop.0 > 0.0, "gflop: expected more than 0")?;
        let (matrices, diverged) = (self.matrices.0, self.diverged);
        let cause = format!("diverged: expected at most the {matrices} matrices, found {diverged}");
        ensure(diverged <= matrices, cause)
    }

    /// The mean from the polar factor, unless any matrix diverged.
    pub fn distance(&self) -> Option<f64> {
        self.distance.filter(|_| self.diverged == 0).map(|distance| distance.0)
    }

    /// All that names the candidate, but for its coefficients.
    pub fn setting(&self) -> Vec<String> {
        let steps = Vec::from_iter(self.restarts.iter().map(u32::to_string)).join(" and ");
        let restarts = (!steps.is_empty()).then(|| format!("restarts after {steps}"));
        let always = [counted(self.steps.0, "step"), self.method.clone(), self.operand.clone()];
        always.into_iter().chain(restarts).collect()
    }
}
