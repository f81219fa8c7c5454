//! Operands packed for the SIMD code, and the range of values that it is exact for.

use ndarray::{ArrayView1, ArrayView2};

use super::DEPTH;
use crate::Format;

/// Columns computed together.
pub(super) const LANES: usize = 16;
pub(super) type Lanes = [f32; LANES];
/// Rows that share one pass over a panel. Their chains are independent, so they overlap in the core.
pub(super) const ROWS: usize = 16;
/// Exponents for which products, their sums and their scale factors are all normal f32 values.
const EXACT_EXPONENTS: std::ops::RangeInclusive<i32> = -50..=40;
/// No product of such values has a lower exponent, so raising the largest one to this cuts nothing.
pub(super) const LOWEST_EXPONENT: i32 = 2 * *EXACT_EXPONENTS.start();
/// The exponent given to zero: low enough that a zero product never has the largest.
const ZERO_EXPONENT: i16 = -1000;

/// `WIDTH` vectors side by side, cut into blocks and padded with zeros.
pub(super) struct Panel<const WIDTH: usize> {
    pub blocks: Vec<Block<WIDTH>>,
    /// Which vectors have every exponent in `EXACT_EXPONENTS`. The others are packed as zeros.
    pub in_range: [bool; WIDTH],
}

/// The operands of one instruction: `DEPTH` elements of each vector, with their exponents.
#[derive(Clone)]
#[repr(align(64))]
pub(super) struct Block<const WIDTH: usize> {
    pub values: [[f32; WIDTH]; DEPTH],
    pub exponents: [[i16; WIDTH]; DEPTH],
}

impl<const WIDTH: usize> Panel<WIDTH> {
    /// Packs the columns of `vectors`, of which there are at most `WIDTH`.
    pub fn pack(vectors: ArrayView2<f32>, operand: Format) -> Self {
        let zeros =
            Block { values: [[0.0; WIDTH]; DEPTH], exponents: [[ZERO_EXPONENT; WIDTH]; DEPTH] };
        let mut blocks = vec![zeros; vectors.nrows().div_ceil(DEPTH)];
        let mut in_range = [false; WIDTH];
        for (lane, vector) in vectors.columns().into_iter().enumerate() {
            in_range[lane] = is_in_range(vector, operand);
            if !in_range[lane] {
                continue;
            }
            for (k, &value) in vector.iter().enumerate().filter(|&(_, &value)| value != 0.0) {
                blocks[k / DEPTH].values[k % DEPTH][lane] = value;
                blocks[k / DEPTH].exponents[k % DEPTH][lane] = operand.exponent(value) as i16;
            }
        }
        Self { blocks, in_range }
    }
}

fn is_in_range(vector: ArrayView1<f32>, operand: Format) -> bool {
    vector.iter().all(|&value| value == 0.0 || EXACT_EXPONENTS.contains(&operand.exponent(value)))
}
