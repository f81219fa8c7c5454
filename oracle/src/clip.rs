//! Clipping by a global norm whose sum has no order.

/// Bits in one digit of a square.
const DIGIT_BITS: i32 = 22;
/// The exponent of the lowest digit's unit.
const LOWEST: i32 = -320;
/// The digits that count, from the highest that any square has.
const KEPT: i32 = 4;

/// The norm of all these values. Each square is cut into digits at fixed exponents, and the digits
/// of one place are added as integers, so no order of the values changes a bit.
pub fn gradient_norm(values: impl Iterator<Item = f32> + Clone) -> f64 {
    let special: f32 = values.clone().filter(|g| !g.is_finite()).map(f32::abs).sum();
    let largest = values.clone().map(f32::abs).fold(0.0, f32::max);
    if !special.is_finite() || largest == 0.0 {
        return f64::from(special.abs());
    }
    let top = ((exponent(square(largest)) - LOWEST) / DIGIT_BITS).max(KEPT - 1);
    let units: Vec<f64> = (0..KEPT).map(|k| power(LOWEST + DIGIT_BITS * (top - k))).collect();
    let mut sums = [0u128; KEPT as usize];
    for mut left in values.filter(|&g| g != 0.0).map(square) {
        for (sum, unit) in sums.iter_mut().zip(&units) {
            let digit = (left / unit).floor();
            (*sum, left) = (*sum + digit as u128, left - digit * unit);
        }
    }
    sums.iter().zip(units).fold(0.0, |total, (&sum, unit)| total + sum as f64 * unit).sqrt()
}

/// What each gradient is multiplied by.
pub fn clip_factor(max_norm: f64, norm: f64) -> f32 {
    (max_norm / (norm + 1e-6)).min(1.0) as f32
}

/// g², rounded to f32's 24 bits but not to its range.
fn square(g: f32) -> f64 {
    let exact = f64::from(g) * f64::from(g);
    let scale = power(exponent(exact));
    f64::from((exact / scale) as f32) * scale
}

fn exponent(positive: f64) -> i32 {
    (positive.to_bits() >> 52) as i32 - 1023
}

fn power(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}
