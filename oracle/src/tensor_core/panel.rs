//! Operands packed for the SIMD code, and the range of values that it is exact for.
//!
//! An exponent is packed into a byte, as its *gap*: how far it is below [`TOP`]. The gap of a
//! product is the sum of its operands' gaps, and the largest exponent is the least gap. A zero has
//! the gap 255, and sums stop there, so a zero product never has the least.

use ndarray::{ArrayView2, Axis};

use super::DEPTH;
use crate::Format;

/// Columns computed together.
pub(super) const LANES: usize = 16;
pub(super) type Lanes = [f32; LANES];
/// Rows that share one pass over a panel. Their chains are independent, so they overlap in the core.
pub(super) const ROWS: usize = 16;
/// The gaps in one 32-bit word.
pub(super) const GAPS_A_WORD: usize = 4;
/// Exponents for which products, their sums and their scale factors are all normal f32 values.
const EXACT_EXPONENTS: std::ops::RangeInclusive<i32> = -50..=40;
/// With this origin, the least gap is also the exponent field of Hopper's scale factor, 2^(25 − E).
pub(super) const TOP: i32 = 76;
/// No product of exact values has a wider gap, so lowering the least one to this cuts nothing.
pub(super) const WIDEST_GAP: u8 = (2 * (TOP - *EXACT_EXPONENTS.start())) as u8;

/// `WIDTH` vectors side by side, cut into blocks and padded with zeros.
pub(super) struct Panel<const WIDTH: usize> {
    pub blocks: Vec<Block<WIDTH>>,
    /// Which vectors have every exponent in `EXACT_EXPONENTS`. The sums of the others mean nothing.
    pub in_range: [bool; WIDTH],
}

/// The operands of one instruction: `DEPTH` elements of each vector, with their gaps.
#[repr(C, align(64))]
pub(super) struct Block<const WIDTH: usize> {
    pub values: [[f32; WIDTH]; DEPTH],
    /// Each word has the gaps of consecutive elements of one vector, from its lowest byte up.
    pub gaps: [[u32; WIDTH]; DEPTH / GAPS_A_WORD],
}

/// The part of a block that the tensor core adds at once.
pub(super) struct Turn<'a, const WIDTH: usize> {
    pub values: &'a [[f32; WIDTH]],
    pub gaps: &'a [[u32; WIDTH]],
}

impl<const WIDTH: usize> Panel<WIDTH> {
    /// Packs the columns of `vectors`, of which there are at most `WIDTH`.
    pub fn pack(vectors: ArrayView2<f32>, operand: Format) -> Self {
        let mut misfits = [0; WIDTH];
        let pack = |elements| Block::pack(elements, operand, &mut misfits);
        let blocks = vectors.axis_chunks_iter(Axis(0), DEPTH).map(pack).collect();
        Self { blocks, in_range: misfits.map(|misfit| misfit == 0) }
    }
}

impl<const WIDTH: usize> Block<WIDTH> {
    #[inline]
    pub fn turn<const PRODUCTS: usize>(&self, turn: usize) -> Turn<'_, WIDTH> {
        let words = PRODUCTS / GAPS_A_WORD;
        let values = &self.values[turn * PRODUCTS..][..PRODUCTS];
        Turn { values, gaps: &self.gaps[turn * words..][..words] }
    }

    /// A value that is out of range is packed as zero, and sets its vector's entry in `misfits`.
    fn pack(elements: ArrayView2<f32>, operand: Format, misfits: &mut [u32; WIDTH]) -> Self {
        let (mut values, mut gaps) = ([[0.0; WIDTH]; DEPTH], [[0; WIDTH]; DEPTH / GAPS_A_WORD]);
        for (k, values) in values.iter_mut().enumerate().take(elements.nrows()) {
            for (lane, value) in values.iter_mut().enumerate().take(elements.ncols()) {
                *value = elements[[k, lane]];
            }
        }
        // This loop has no branch, so that the compiler can vectorise it.
        for (k, values) in values.iter_mut().enumerate() {
            for (lane, value) in values.iter_mut().enumerate() {
                let (exponent, non_zero) = (operand.exponent(*value), *value != 0.0);
                let fits = EXACT_EXPONENTS.contains(&exponent);
                misfits[lane] |= u32::from(non_zero & !fits);
                *value = if fits { *value } else { 0.0 };
                let gap = if non_zero & fits { (TOP - exponent) as u32 } else { u8::MAX.into() };
                gaps[k / GAPS_A_WORD][lane] |= gap << (8 * (k % GAPS_A_WORD));
            }
        }
        Self { values, gaps }
    }
}
