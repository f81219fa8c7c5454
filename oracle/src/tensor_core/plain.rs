//! The model in its plain form.

use ndarray::{ArrayView1, Axis};

use crate::Format;

/// Products in one tensor-core instruction.
pub const DEPTH: usize = 16;

/// Bits that a term keeps below the largest exponent.
pub(super) const KEPT_BITS: i32 = 25;

/// One instruction: `c + a[0]·b[0] + ... + a[15]·b[15]`, for operands of the given format.
pub fn block(a: &[f32; DEPTH], b: &[f32; DEPTH], c: f32, operand: Format) -> f32 {
    // Each product is exact, and its exponent is the sum of the operands' exponents.
    let terms = || {
        let products = a.iter().zip(b).map(|(&a, &b)| {
            (f64::from(a) * f64::from(b), operand.exponent(a) + operand.exponent(b))
        });
        products.chain([(f64::from(c), Format::F32.exponent(c))])
    };

    // NaN and infinity behave as in IEEE arithmetic. No finite sum overflows an f64.
    let special: f64 = terms().map(|(value, _)| value).sum();
    if !special.is_finite() {
        return Format::F32.round(special as f32);
    }

    // Each term is cut toward zero to a multiple of one unit, and the terms are added exactly.
    let non_zero = terms().filter(|&(value, _)| value != 0.0);
    let largest = non_zero.map(|(_, exponent)| exponent).fold(-133, i32::max);
    let unit = power_of_two(largest - KEPT_BITS);
    let units: i64 = terms().map(|(value, _)| (value / unit) as i64).sum();
    toward_zero(units as f64 * unit)
}

/// A long product: [`block`] applied in ascending order from zero, the last one padded with zeros.
///
/// # Panics
/// If the lengths differ.
pub fn dot(a: ArrayView1<f32>, b: ArrayView1<f32>, operand: Format) -> f32 {
    assert_eq!(a.len(), b.len(), "the operands of a product must have one length");
    let padded = |x: ArrayView1<f32>| std::array::from_fn(|k| x.get(k).copied().unwrap_or(0.0));
    let blocks = a.axis_chunks_iter(Axis(0), DEPTH).zip(b.axis_chunks_iter(Axis(0), DEPTH));
    blocks.fold(0.0, |c, (a, b)| block(&padded(a), &padded(b), c, operand))
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// Cuts toward zero to f32, except that overflow gives infinity. Zero is always +0.
fn toward_zero(value: f64) -> f32 {
    let nearest = value as f32;
    let rounded_away = f64::from(nearest).abs() > value.abs() && value.abs() < power_of_two(128);
    f32::from_bits(nearest.to_bits() - u32::from(rounded_away)) + 0.0
}
