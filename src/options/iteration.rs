//! The options of the Newton-Schulz iteration.

use std::ops::Range;
use std::str::FromStr;

use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{DType, named};
use crate::error::require;
use crate::{Error, Result};

/// The most steps that an iteration may have.
pub(crate) const MAX_STEPS: usize = 100;

const CLASSIC: [[f64; 3]; 1] = [[3.4445, -4.7750, 2.0315]];
const QUINTIC: [[f64; 3]; 5] = [
    [4.0848, -6.8946, 2.9270],
    [3.9505, -6.3029, 2.6377],
    [3.7418, -5.5913, 2.3037],
    [2.8769, -3.1427, 1.2046],
    [2.8366, -3.0525, 1.2012],
];
const POLAR_EXPRESS: [[f64; 3]; 5] = [
    [8.287212, -23.595887, 17.300387],
    [4.107059, -2.947850, 0.544843],
    [3.948691, -2.908902, 0.551819],
    [3.318420, -2.488488, 0.510049],
    [2.300652, -1.668904, 0.418807],
];
/// 1.05, its cube and its fifth power. Without this margin, low-rank input diverges.
const POLAR_EXPRESS_MARGIN: [f64; 3] = [1.05, 1.157625, 1.2762815625];
/// The quintic whose fixed point at 1 is flattest.
const CONVERGING: [f64; 3] = [1.875, -1.25, 0.375];

/// The (a, b, c) of each step's polynomial a·x + b·x³ + c·x⁵. `Display` writes what [`FromStr`]
/// reads, with no loss.
#[derive(Clone, Debug, PartialEq, derive_more::Display)]
#[display(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Coefficients {
    /// Keller Jordan's one row, repeated.
    Classic,
    /// Jiacheng You's five rows.
    Quintic,
    /// The Polar Express (arXiv 2505.16932), with a margin of 5%.
    PolarExpress,
    /// The caller's rows. Past their end the last is repeated.
    #[display("{}", _0.iter().map(|row| row.iter().join(",")).join(";"))]
    Custom(Vec<[f64; 3]>),
}

impl Coefficients {
    fn row(&self, step: usize) -> [f64; 3] {
        let with_margin =
            |row: &[f64; 3]| std::array::from_fn(|i| row[i] / POLAR_EXPRESS_MARGIN[i]);
        match self {
            Self::Classic => CLASSIC[0],
            Self::Quintic => QUINTIC.get(step).copied().unwrap_or(CONVERGING),
            Self::PolarExpress => POLAR_EXPRESS.get(step).map_or(CONVERGING, with_margin),
            Self::Custom(rows) => rows[step.min(rows.len() - 1)],
        }
    }
}

impl Serialize for Coefficients {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Coefficients {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }
}

/// Reads `classic`, `quintic`, `polar-express`, or rows such as `3.4,-4.8,2.0;1.9,-1.3,0.4`.
impl FromStr for Coefficients {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let row = |row: &str| {
            let numbers: Option<Vec<f64>> = row.split(',').map(|n| n.trim().parse().ok()).collect();
            numbers.and_then(|numbers| numbers.try_into().ok()).ok_or_else(|| {
                let choices = "classic, quintic, polar-express, or rows as 'a,b,c;a,b,c'";
                Error::option("coefficients", format!("'{row}' is not one of {choices}"))
            })
        };
        match text {
            "classic" => Ok(Self::Classic),
            "quintic" => Ok(Self::Quintic),
            "polar-express" => Ok(Self::PolarExpress),
            _ => {
                let rows = text.trim().trim_end_matches(';').split(';');
                rows.map(row).collect::<Result<_>>().map(Self::Custom)
            }
        }
    }
}

named! {
    /// How the polynomial is evaluated.
    "method", enum Method {
        /// Gram, if operands are f16 and the long side is at least 1.25 times the short one.
        Auto = "auto",
        /// Every step updates the matrix.
        Standard = "standard",
        /// Steps work on the small Gram matrix (Zhang, Amsel, Chen and Dao, 2026).
        Gram = "gram",
    }
}

/// How a matrix is orthogonalised.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Iteration {
    /// The polynomial of each step.
    pub coefficients: Coefficients,
    /// The number of steps, from 1 to 100.
    #[serde(rename = "ns_steps")]
    pub steps: usize,
    /// The Gram method restarts after this many steps. `None` takes the table's own restarts.
    pub restarts: Option<Vec<usize>>,
    /// How the polynomial is evaluated.
    pub method: Method,
    /// f16, or for the standard method bf16.
    pub operand: DType,
    /// The least divisor of the normalisation.
    pub eps: f64,
}

impl Default for Iteration {
    fn default() -> Self {
        Self {
            coefficients: Coefficients::Quintic,
            steps: 5,
            restarts: None,
            method: Method::Auto,
            operand: DType::F16,
            eps: 1e-15,
        }
    }
}

impl Iteration {
    pub(crate) fn validate(&self) -> Result<()> {
        let steps = self.steps;
        require("steps", steps, (1..=MAX_STEPS).contains(&steps), "from 1 to 100")?;
        require("eps", self.eps, self.eps >= 0.0 && self.eps.is_finite(), "finite and at least 0")?;
        require("operand", self.operand, self.operand != DType::F32, "f16 or bf16")?;
        let usable = self.method != Method::Gram || self.operand == DType::F16;
        require("operand", self.operand, usable, "f16 for the gram method")?;
        if let Coefficients::Custom(rows) = &self.coefficients {
            let finite = rows.iter().flatten().all(|&value| (value as f32).is_finite());
            let wanted = "one or more rows of finite numbers";
            require("coefficients", format!("{rows:?}"), finite && !rows.is_empty(), wanted)?;
        }
        if let Some(restarts) = &self.restarts {
            let inside = restarts.iter().all(|restart| (1..steps).contains(restart));
            let ascending = restarts.is_sorted_by(|a, b| a < b);
            let wanted = format!("ascending, above 0 and below the {steps} steps");
            require("restarts", format!("{restarts:?}"), inside && ascending, &wanted)?;
        }
        Ok(())
    }

    /// (a, b, c) for each step, once it is validated. Public only for the Python package.
    #[doc(hidden)]
    pub fn rows(&self) -> Vec<[f64; 3]> {
        (0..self.steps).map(|step| self.coefficients.row(step)).collect()
    }

    /// The steps of each Gram segment. Longer segments let rounding errors in X·Xᵀ grow unbounded.
    pub(crate) fn segments(&self) -> Vec<Range<usize>> {
        let gentle = matches!(self.coefficients, Coefficients::Classic | Coefficients::Quintic);
        let usual = || (2..self.steps).step_by(if gentle { 3 } else { 2 }).collect();
        let bounds = [vec![0], self.restarts.clone().unwrap_or_else(usual), vec![self.steps]];
        bounds.concat().windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    pub(crate) fn uses_gram(&self, rows: usize, columns: usize) -> bool {
        match self.method {
            Method::Auto => {
                self.operand == DType::F16 && 4 * rows.max(columns) >= 5 * rows.min(columns)
            }
            method => method == Method::Gram,
        }
    }
}
