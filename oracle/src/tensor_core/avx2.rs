//! [`super::portable`] with AVX2: exponents in one vector of 16 lanes, values in two of 8.

use std::arch::x86_64::*;

use bytemuck::must_cast;

use super::panel::{Block, LANES, LOWEST_EXPONENT, Lanes, ROWS};
use super::plain::KEPT_BITS;

#[target_feature(enable = "avx2")]
pub(super) fn accumulate(a: &Block<ROWS>, b: &Block<LANES>, sums: &mut [Lanes]) {
    for (row, sums) in sums.iter_mut().enumerate() {
        let mut largest = _mm256_set1_epi16(LOWEST_EXPONENT as i16);
        for (a, &b) in a.exponents.iter().zip(&b.exponents) {
            let exponents = _mm256_add_epi16(_mm256_set1_epi16(a[row]), must_cast(b));
            largest = _mm256_max_epi16(largest, exponents);
        }
        let largest: [__m128i; 2] = must_cast(largest);
        let mut c: [__m256; 2] = must_cast(*sums);
        let (low, high) = (Unit::new(largest[0], c[0]), Unit::new(largest[1], c[1]));

        let mut units = [_mm256_setzero_si256(); 2];
        for (a, &b) in a.values.iter().zip(&b.values) {
            let (a, b) = (_mm256_set1_ps(a[row]), must_cast::<_, [__m256; 2]>(b));
            units[0] = _mm256_add_epi32(units[0], low.count(_mm256_mul_ps(a, b[0])));
            units[1] = _mm256_add_epi32(units[1], high.count(_mm256_mul_ps(a, b[1])));
        }
        c[0] = _mm256_mul_ps(add_toward_zero(units[0], low.count(c[0])), low.size);
        c[1] = _mm256_mul_ps(add_toward_zero(units[1], high.count(c[1])), high.size);
        *sums = must_cast(c);
    }
}

/// The power of two that terms are cut to, in each of 8 lanes.
struct Unit {
    size: __m256,
    reciprocal: __m256,
}

impl Unit {
    #[target_feature(enable = "avx2")]
    fn new(largest_of_products: __m128i, c: __m256) -> Self {
        let of_products = _mm256_cvtepi16_epi32(largest_of_products);
        let of_products = _mm256_add_epi32(of_products, _mm256_set1_epi32(127));
        let of_c = _mm256_srli_epi32::<24>(_mm256_slli_epi32::<1>(must_cast(c)));
        let biased = _mm256_max_epi32(of_products, of_c);
        let size = _mm256_sub_epi32(biased, _mm256_set1_epi32(KEPT_BITS));
        let reciprocal = _mm256_sub_epi32(_mm256_set1_epi32(2 * 127), size);
        Self {
            size: must_cast(_mm256_slli_epi32::<23>(size)),
            reciprocal: must_cast(_mm256_slli_epi32::<23>(reciprocal)),
        }
    }

    /// How many whole units a term has.
    #[target_feature(enable = "avx2")]
    fn count(&self, term: __m256) -> __m256i {
        _mm256_cvttps_epi32(_mm256_mul_ps(term, self.reciprocal))
    }
}

/// `a + b`, which may need 33 bits, cut toward zero to f32.
#[target_feature(enable = "avx2")]
fn add_toward_zero(a: __m256i, b: __m256i) -> __m256 {
    // Half the sum cannot overflow, and has its sign.
    let differing = _mm256_srai_epi32::<1>(_mm256_xor_si256(a, b));
    let sign = _mm256_srai_epi32::<31>(_mm256_add_epi32(_mm256_and_si256(a, b), differing));
    let size = _mm256_sub_epi32(_mm256_xor_si256(_mm256_add_epi32(a, b), sign), sign);
    // With the 25th significant bit clear, rounding to nearest rounds down.
    let size = _mm256_andnot_si256(_mm256_srli_epi32::<24>(size), size);
    // The conversion is signed, so the halves go through it apart.
    let high = _mm256_cvtepi32_ps(_mm256_srli_epi32::<16>(size));
    let low = _mm256_cvtepi32_ps(_mm256_and_si256(size, _mm256_set1_epi32(0xffff)));
    let size = _mm256_add_ps(_mm256_mul_ps(high, _mm256_set1_ps(65536.0)), low);
    _mm256_or_ps(size, must_cast(_mm256_slli_epi32::<31>(sign)))
}
