//! Which algorithm takes a tensor, and how it is cut into matrices.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use crate::{Error, Result};

/// Kernels index a matrix with 32 bits, once its rows are padded to 8 elements.
const MAX_MATRIX_ELEMENTS: usize = 1 << 31;
/// The most matrices in one tensor.
const MAX_MATRICES: usize = 1 << 22;

/// Which algorithm takes a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// AdamW.
    AdamW,
    /// Muon, as one matrix: (first axis, the rest).
    Matrix,
    /// Muon, with the last two axes as the matrix and the others as a batch.
    Stack,
    /// As `Matrix`, cut into pieces of these numbers of rows. Each piece is a matrix of its own.
    FusedMatrix(Vec<usize>),
    /// As `Stack`, with each matrix cut in that way.
    FusedStack(Vec<usize>),
}

/// A run of a row-major tensor that is orthogonalised as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Matrix {
    pub start: usize,
    pub rows: usize,
    pub columns: usize,
}

impl Matrix {
    pub fn len(&self) -> usize {
        self.rows * self.columns
    }

    pub fn elements(&self) -> Range<usize> {
        self.start..self.start + self.len()
    }
}

impl Route {
    pub(crate) fn is_stack(&self) -> bool {
        matches!(self, Self::Stack | Self::FusedStack(_))
    }

    pub(crate) fn fused_rows(&self) -> Option<&[usize]> {
        match self {
            Self::FusedMatrix(rows) | Self::FusedStack(rows) => Some(rows),
            _ => None,
        }
    }

    /// The tensor's non-empty matrices, in order. AdamW has none.
    pub(crate) fn matrices(&self, name: &str, shape: &[usize]) -> Result<Vec<Matrix>> {
        let refuse = |reason: String| Err(Error::tensor(name, reason));
        let len = super::checked_len(name, shape)?;
        if *self == Self::AdamW {
            return Ok(Vec::new());
        }
        if shape.len() < 2 {
            return refuse(format!("Muon needs two or more axes, but the shape is {shape:?}"));
        }
        let (batch, matrix) = shape.split_at(if self.is_stack() { shape.len() - 2 } else { 0 });
        let (batch, columns): (usize, usize) =
            (batch.iter().product(), matrix[1..].iter().product());
        let pieces = self.fused_rows().unwrap_or(&matrix[..1]);
        if pieces.iter().fold(0, |sum: usize, &rows| sum.saturating_add(rows)) != matrix[0] {
            return refuse(format!(
                "fused rows {pieces:?} do not add up to its {} rows",
                matrix[0]
            ));
        }
        if len == 0 {
            return Ok(Vec::new());
        }
        if let Some(rows) =
            pieces.iter().find(|&rows| rows * columns.next_multiple_of(8) >= MAX_MATRIX_ELEMENTS)
        {
            return refuse(format!(
                "a matrix of {rows} by {columns} has, once padded, 2^31 elements or more"
            ));
        }
        if batch.saturating_mul(pieces.len()) > MAX_MATRICES {
            return refuse(format!("shape {shape:?} holds more than 2^22 matrices"));
        }
        let mut end = 0;
        let matrices = (0..batch).flat_map(|_| pieces).filter(|&&rows| rows > 0).map(|&rows| {
            let matrix = Matrix { start: end, rows, columns };
            end += matrix.len();
            matrix
        });
        Ok(matrices.collect())
    }
}

/// Writes what [`FromStr`] reads.
impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = match self {
            Self::AdamW => "adamw",
            Self::Matrix | Self::FusedMatrix(_) => "matrix",
            Self::Stack | Self::FusedStack(_) => "stack",
        };
        f.write_str(kind)?;
        for (index, rows) in self.fused_rows().unwrap_or_default().iter().enumerate() {
            write!(f, "{}{rows}", if index == 0 { ':' } else { ',' })?;
        }
        Ok(())
    }
}

/// Reads `adamw`, `matrix` or `stack`, the last two with optional fused rows: `matrix:64,16,16`.
impl FromStr for Route {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let rows = |list: &str| list.split(',').map(|rows| rows.trim().parse().ok()).collect();
        let route = match text.split_once(':') {
            None if text == "adamw" => Some(Self::AdamW),
            None if text == "matrix" => Some(Self::Matrix),
            None if text == "stack" => Some(Self::Stack),
            Some(("matrix", list)) => Option::map(rows(list), Self::FusedMatrix),
            Some(("stack", list)) => Option::map(rows(list), Self::FusedStack),
            _ => None,
        };
        let choices = "adamw, matrix, stack, matrix:ROWS,ROWS,... or stack:ROWS,ROWS,...";
        route.ok_or_else(|| Error::option("route", format!("'{text}' is not one of {choices}")))
    }
}
