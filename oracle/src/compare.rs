//! Bitwise comparison.

use std::fmt;

use ndarray::{ArrayView, Dimension, IntoDimension};

/// How two arrays differ.
#[derive(Clone, Debug, PartialEq)]
pub enum Difference {
    /// They have different shapes.
    Shape {
        /// The shape that should have been.
        expected: Vec<usize>,
        /// The shape that was.
        found: Vec<usize>,
    },
    /// Some values have different bits.
    Values {
        /// How many differ.
        count: usize,
        /// The coordinate of the first, in row-major order.
        first: Vec<usize>,
        /// The value that should have been there.
        expected: f32,
        /// The value that was there.
        found: f32,
    },
}

/// Compares bits, so 0 differs from -0 and a NaN equals only the same NaN. `None` means equal.
pub fn compare<D: Dimension>(
    expected: ArrayView<f32, D>,
    found: ArrayView<f32, D>,
) -> Option<Difference> {
    if expected.shape() != found.shape() {
        let (expected, found) = (expected.shape().to_vec(), found.shape().to_vec());
        return Some(Difference::Shape { expected, found });
    }
    let differs = |(a, b): &(&f32, &f32)| a.to_bits() != b.to_bits();
    let position = expected.iter().zip(&found).position(|pair| differs(&pair))?;
    let first = expected.indexed_iter().nth(position)?.0.into_dimension();
    Some(Difference::Values {
        count: expected.iter().zip(&found).filter(differs).count(),
        first: first.slice().to_vec(),
        expected: expected[first.clone()],
        found: found[first],
    })
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Shape { expected, found } => {
                write!(f, "expected shape {expected:?}, found {found:?}")
            }
            Self::Values { count, first, expected, found } => write!(
                f,
                "{count} value(s) differ, first at {first:?}: \
                 expected {expected:e} ({:#010x}), found {found:e} ({:#010x})",
                expected.to_bits(),
                found.to_bits(),
            ),
        }
    }
}
