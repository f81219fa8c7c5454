//! One tensor-core instruction on packed operands, in f32 and integer arithmetic.

use super::panel::*;
use super::plain::DEPTH;
use crate::Format;

/// [`super::TensorCore::block`] for each row of `a` against each lane of `b`.
pub(super) fn accumulate<const PRODUCTS: usize, const KEPT_BITS: i32>(
    a: &Block<ROWS>,
    b: &Block<LANES>,
    sums: &mut [Lanes],
) {
    for turn in 0..DEPTH / PRODUCTS {
        add(a.turn::<PRODUCTS>(turn), b.turn::<PRODUCTS>(turn), KEPT_BITS, sums);
    }
}

#[inline]
fn add(a: Turn<ROWS>, b: Turn<LANES>, kept_bits: i32, sums: &mut [Lanes]) {
    for (row, c) in sums.iter_mut().enumerate() {
        let mut least = [[WIDEST_GAP; GAPS_A_WORD]; LANES];
        for (a, b) in a.gaps.iter().zip(b.gaps) {
            let (a, b) = ([a[row].to_le_bytes(); LANES], b.map(u32::to_le_bytes));
            let pairs = a.as_flattened().iter().zip(b.as_flattened());
            for (least, (a, &b)) in least.as_flattened_mut().iter_mut().zip(pairs) {
                *least = a.saturating_add(b).min(*least);
            }
        }
        let per_unit: Lanes = std::array::from_fn(|lane| {
            let of_products = 2 * TOP - i32::from(least[lane].into_iter().fold(u8::MAX, u8::min));
            power_of_two(kept_bits - of_products.max(Format::F32.exponent(c[lane])))
        });

        // Sixteen products, each under 2^27 units, fit an i32. With `c` they may not.
        let mut units = [0; LANES];
        for (a, b) in a.values.iter().zip(b.values) {
            for lane in 0..LANES {
                units[lane] += (a[row] * b[lane] * per_unit[lane]) as i32;
            }
        }
        for lane in 0..LANES {
            let sum = f64::from(units[lane]) + f64::from((c[lane] * per_unit[lane]) as i32);
            let toward_zero = f64::from_bits(sum.to_bits() >> SPARE_BITS << SPARE_BITS) as f32;
            c[lane] = toward_zero / per_unit[lane];
        }
    }
}

/// The fraction bits that an f64 has beyond an f32's.
const SPARE_BITS: u32 = f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS;

fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}
