//! The reduction of the ranks' gradients.

use ndarray::{ArrayD, ArrayViewD};

/// (((g₀ + g₁) + g₂) + …) / divisor, each operation in f32. The divisor is 1 for a sum, and the
/// number of ranks for a mean. `None` if there are no gradients.
pub fn reduce(gradients: &[ArrayViewD<f32>], divisor: f32) -> Option<ArrayD<f32>> {
    let (first, others) = gradients.split_first()?;
    Some(others.iter().fold(first.to_owned(), |sum, gradient| sum + gradient) / divisor)
}
