//! Which algorithm takes a tensor, and how it is cut into matrices.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use super::split::{Cut, MAX_MATRICES, Piece, Split};
use crate::{Error, Result};

/// Kernels index a matrix with 32 bits. This counts rows as padded to 8 elements, and leaves room for more.
const MAX_MATRIX_ELEMENTS: usize = 1 << 31;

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
    /// A matrix or a stack that is stored transposed, or is cut in any other way. See [`FromStr`].
    Split(Split),
}

/// A run of a row-major tensor that goes to one owner. It is orthogonalised as one, unless
/// [`Route::pieces`] cuts it.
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

    /// All of it, as one piece.
    pub fn as_piece(&self) -> Piece {
        let (Self { rows, columns, .. }, run) = (*self, self.len());
        Piece { start: 0, run, period: run, rows, columns, transposed: false }
    }
}

/// A tensor's matrices without a list of them, which could be long: one run of heights, repeated.
#[derive(Default)]
pub(crate) struct Matrices {
    /// How many of the tensor's leading axes count the repeats.
    pub batch_axes: usize,
    pub batch: usize,
    pub heights: Vec<usize>,
    pub columns: usize,
}

impl Route {
    /// Every route to Muon, in one form.
    pub(crate) fn split(&self) -> Option<Split> {
        let (stack, cut) = match self {
            Self::AdamW => return None,
            Self::Split(split) => return Some(split.clone()),
            Self::Matrix => (false, Cut::Whole),
            Self::Stack => (true, Cut::Whole),
            Self::FusedMatrix(rows) => (false, Cut::Sizes(rows.clone())),
            Self::FusedStack(rows) => (true, Cut::Sizes(rows.clone())),
        };
        Some(Split { stack, transposed: false, columns: false, cut })
    }

    pub(crate) fn is_stack(&self) -> bool {
        self.split().is_some_and(|split| split.stack)
    }

    /// Whether the sizes of the cut fix this axis of a tensor that has `axes` of them.
    pub(crate) fn cuts(&self, axis: usize, axes: usize) -> bool {
        let Some(split) = self.split().filter(|split| split.cut != Cut::Whole) else {
            return false;
        };
        let rows = if split.stack { axes - 2 } else { 0 };
        if split.columns == split.transposed { axis == rows } else { axis > rows }
    }

    /// What building an optimizer checks of a tensor's shape, for a binding that builds later.
    #[doc(hidden)]
    pub fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        self.cut(name, shape).map(drop)
    }

    /// The tensor's non-empty matrices, in order. AdamW has none.
    pub(crate) fn matrices(&self, name: &str, shape: &[usize]) -> Result<Vec<Matrix>> {
        let Matrices { batch, heights, columns, .. } = self.cut(name, shape)?;
        let mut end = 0;
        let matrices = (0..batch).flat_map(|_| &heights).map(|&rows| {
            let matrix = Matrix { start: end, rows, columns };
            end += matrix.len();
            matrix
        });
        Ok(matrices.collect())
    }

    /// Checks the shape against the limits, and describes [`Self::matrices`].
    pub(crate) fn cut(&self, name: &str, shape: &[usize]) -> Result<Matrices> {
        let refuse = |reason: String| Error::tensor(name, reason);
        let len = super::checked_len(name, shape)?;
        let Some(split) = self.split() else { return Ok(Matrices::default()) };
        if shape.len() < 2 {
            return Err(refuse(format!("Muon needs two or more axes, but the shape is {shape:?}")));
        }
        let batch_axes = if split.stack { shape.len() - 2 } else { 0 };
        let (batch, matrix) = shape.split_at(batch_axes);
        let (batch, columns): (usize, usize) =
            (batch.iter().product(), matrix[1..].iter().product());
        let pieces = split.pieces(matrix[0], columns).map_err(refuse)?;
        if len == 0 {
            return Ok(Matrices::default());
        }
        let heights = match split.is_contiguous() {
            true => pieces.iter().map(|piece| piece.rows).collect(),
            false => vec![matrix[0]],
        };
        let padded = |rows: usize| match split.transposed {
            true => columns * rows.next_multiple_of(8),
            false => rows * columns.next_multiple_of(8),
        };
        if let Some(rows) = heights.iter().find(|&&rows| padded(rows) >= MAX_MATRIX_ELEMENTS) {
            return Err(refuse(format!(
                "a matrix of {rows} by {columns} has, once padded, 2^31 elements or more"
            )));
        }
        if batch.saturating_mul(pieces.len()) > MAX_MATRICES {
            return Err(refuse(format!("shape {shape:?} holds more than 2^22 matrices")));
        }
        Ok(Matrices { batch_axes, batch, heights, columns })
    }

    /// The axes of a stack, and the pieces of each stored matrix in order, however they lie.
    pub(crate) fn stack_and_pieces<'a>(&self, shape: &'a [usize]) -> (&'a [usize], Vec<Piece>) {
        let Some(split) = self.split().filter(|_| shape.len() >= 2) else {
            return (&[], Vec::new());
        };
        let (stack, matrix) = shape.split_at(if split.stack { shape.len() - 2 } else { 0 });
        let pieces = || split.pieces(matrix[0], matrix[1..].iter().product()).ok();
        (stack, (!shape.contains(&0)).then(pieces).flatten().unwrap_or_default())
    }

    /// What one of [`Self::matrices`] is rearranged into. `None` if it is iterated as it lies.
    pub(crate) fn pieces(&self, matrix: &Matrix) -> Option<Vec<Piece>> {
        match self {
            Self::Split(split) if !split.is_contiguous() => {
                split.pieces(matrix.rows, matrix.columns).ok()
            }
            _ => None,
        }
    }
}

/// Writes what [`FromStr`] reads.
impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.split() {
            Some(split) => split.fmt(f),
            None => f.write_str("adamw"),
        }
    }
}

/// Reads `adamw`, or `matrix` or `stack` with any of these after it, in this order:
///
/// - `:transposed`, for matrices that are stored as (inputs, outputs). What follows speaks of the
///   transpose, whose rows are the outputs.
/// - `:columns`, to cut the columns and not the rows.
/// - A cut: `:64,16,16` for pieces of these sizes, `:interleaved=1,1` for pieces that take turns in
///   bands of these sizes, or `:blocks=64` for equal pieces such as heads.
impl FromStr for Route {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let words: Vec<&str> = text.split(':').collect();
        let split = match words[..] {
            ["adamw"] => return Ok(Self::AdamW),
            [kind @ ("matrix" | "stack"), ..] => Split::parse(kind == "stack", &words[1..]),
            _ => None,
        };
        let split = split.ok_or_else(|| {
            let choices = "adamw, matrix, stack, matrix:ROWS,ROWS,... or stack:ROWS,ROWS,...; \
                a split is matrix or stack, then :transposed or :columns if need be, and then \
                :SIZES, :interleaved=SIZES or :blocks=SIZE";
            Error::option("route", format!("'{text}' is not one of {choices}"))
        })?;
        Ok(match (split.is_contiguous(), split.stack, &split.cut) {
            (true, false, Cut::Whole) => Self::Matrix,
            (true, true, Cut::Whole) => Self::Stack,
            (true, false, Cut::Sizes(rows)) => Self::FusedMatrix(rows.clone()),
            (true, true, Cut::Sizes(rows)) => Self::FusedStack(rows.clone()),
            _ => Self::Split(split),
        })
    }
}
