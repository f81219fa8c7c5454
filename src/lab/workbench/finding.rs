//! The report on a kernel whose bits differ from the reference.

use std::fmt;

use ndarray::Array2;
use orthostep_oracle::{singular_values, truth};
use serde::Serialize;

use super::outputs::ElementDiff;
use crate::DType;

/// The most that an inexact iteration may be from f64: as a whole, and in any singular value.
const INEXACT_BOUND: f64 = 0.05;

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// Such as `momentum`, or `iteration 2, T = R·Z + a·R`.
    pub stage: String,
    /// Which of the stage's results.
    pub result: String,
    pub differing: usize,
    /// The first that differs, and the one that differs most.
    pub elements: Vec<Element>,
    /// The accuracy of the whole iteration, for `--inexact` kernels.
    pub accuracy: Option<Accuracy>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Element {
    pub matrix: usize,
    pub coordinate: [usize; 2],
    pub expected: f64,
    pub found: f64,
    pub exact: f64,
    /// How far from `exact` rounding alone could take the result.
    pub rounding: f64,
}

impl Element {
    /// `dtype` is `None` for f64.
    pub(super) fn new(diff: ElementDiff, terms: &[f64], dtype: Option<DType>) -> Self {
        let ElementDiff { matrix, coordinate, expected, found } = diff;
        let (exact, size): (f64, f64) =
            (terms.iter().sum(), terms.iter().map(|term| term.abs()).sum());
        let (precision, least) = match dtype {
            Some(DType::F16) => (10, 6e-8),
            Some(DType::Bf16) => (7, 0.0),
            _ => (23, 0.0),
        };
        // Two units in the last place of the result's type, and what an f32 sum of these terms may lose.
        let in_sum = size * 0.5f64.powi(21) * (terms.len() as f64).sqrt();
        let rounding = 2.0 * (exact.abs() * 0.5f64.powi(precision)).max(least) + in_sum;
        Self { matrix, coordinate, expected, found, exact, rounding }
    }

    pub fn is_rounding(&self) -> bool {
        (self.found - self.exact).abs() <= self.rounding
    }
}

/// Errors as [reference, kernel], on the matrix where they differ most.
#[derive(Clone, Debug, Serialize)]
pub struct Accuracy {
    pub matrix: usize,
    /// Relative to f64, in the Frobenius norm.
    pub error: [f64; 2],
    /// The farthest that a singular value is from that of f64.
    pub singular_error: [f64; 2],
}

impl Accuracy {
    pub(super) fn new(matrix: usize, exact: &Array2<f64>, results: [Array2<f64>; 2]) -> Self {
        let wanted = singular_values(exact.view()).unwrap_or_default();
        let error =
            results.each_ref().map(|u| truth::norm((u - exact).view()) / truth::norm(exact.view()));
        let farthest = |found: Vec<f64>| {
            found.iter().zip(&wanted).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
        };
        let singular_error = results.map(|u| singular_values(u.view()).map_or(f64::NAN, farthest));
        Self { matrix, error, singular_error }
    }
}

impl Finding {
    /// Whether a kernel that is meant to round otherwise passes.
    pub fn is_tolerable(&self) -> bool {
        match &self.accuracy {
            Some(Accuracy { error, singular_error, .. }) => {
                error[1] <= INEXACT_BOUND && singular_error[1] <= INEXACT_BOUND
            }
            None => !self.elements.is_empty() && self.elements.iter().all(Element::is_rounding),
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.stage, self.result)?;
        if !self.elements.is_empty() {
            write!(f, " differs in {} of its values", self.differing)?;
        }
        for (which, element) in ["first", "largest"].iter().zip(&self.elements) {
            let Element { matrix, coordinate, expected, found, exact, .. } = element;
            let hint = match element.is_rounding() {
                true => "rounding could do that",
                false => "too far for rounding",
            };
            write!(f, "\n  {which}: matrix {matrix} at {coordinate:?}: ")?;
            write!(f, "expected {expected:.8e}, found {found:.8e}")?;
            let [expected, found] = [expected, found].map(|value| (value - exact).abs());
            write!(f, "\n    they are {expected:.1e} and {found:.1e} from f64: {hint}")?;
        }
        let Some(Accuracy { matrix, error, singular_error }) = &self.accuracy else {
            return Ok(());
        };
        let [expected, found] = error.map(|error| 100.0 * error);
        write!(f, "\n  at the end, matrix {matrix} is {found:.3}% from f64, ")?;
        write!(f, "where the reference is {expected:.3}%")?;
        let [expected, found] = singular_error;
        write!(f, "\n  its singular values are within {found:.4} of f64's, ")?;
        write!(f, "where the reference's are within {expected:.4}")
    }
}
