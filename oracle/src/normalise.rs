//! X = d / max(‖d‖, eps), with the order of the sum fixed.

use ndarray::{Array2, ArrayView2};

use crate::Format;

/// Elements of the row-major matrix in one block of the sum.
const BLOCK: usize = 4096;
/// Partial sums that a block, or the list of blocks, is dealt out to.
const LANES: usize = 256;
const TWO_TO_THE_64: f64 = 18_446_744_073_709_551_616.0;

pub(crate) fn normalise(d: ArrayView2<f32>, eps: f64, operand: Format) -> Array2<f32> {
    let norm = sum_of_squares(d).sqrt();
    let divisor = if norm > eps { norm } else { eps };
    // The reciprocal is applied as two f32 factors, because one alone could leave f32's range.
    let coarse = match divisor {
        large if large > TWO_TO_THE_64 => 1.0 / TWO_TO_THE_64,
        small if small < 1.0 / TWO_TO_THE_64 => TWO_TO_THE_64,
        _ => 1.0,
    };
    let fine = if norm == 0.0 { 0.0 } else { 1.0 / (divisor * coarse) };
    d.mapv(|d| operand.round(d * coarse as f32 * fine as f32))
}

fn sum_of_squares(d: ArrayView2<f32>) -> f64 {
    let squares: Vec<f64> = d.iter().map(|&d| f64::from(d) * f64::from(d)).collect();
    let blocks: Vec<f64> = squares.chunks(BLOCK).map(|block| tree_sum(block, 4)).collect();
    tree_sum(&blocks, 1)
}

/// Deals the values to the lanes, `run` at a time. Each lane adds its own in order, and then
/// neighbours are added in pairs until one sum is left.
pub(crate) fn tree_sum(values: &[f64], run: usize) -> f64 {
    let mut sums = vec![0.0; LANES];
    for (index, value) in values.iter().enumerate() {
        sums[index / run % LANES] += value;
    }
    while sums.len() > 1 {
        sums = sums.chunks(2).map(|pair| pair[0] + pair[1]).collect();
    }
    sums[0]
}
