//! The vector kernel with AVX2: a row of a tile is two vectors of 8 lanes.

use std::arch::x86_64::{
    __m256 as Floats, __m256i as Words, _mm256_add_epi32 as add,
    _mm256_adds_epu8 as saturating_add_bytes, _mm256_and_si256 as and,
    _mm256_cvttps_epi32 as truncate, _mm256_min_epu8 as min_bytes,
    _mm256_min_epu32 as min_unsigned, _mm256_mul_ps as multiply, _mm256_set1_epi32 as splat_words,
    _mm256_set1_ps as splat_floats, _mm256_slli_epi32 as shift_left,
    _mm256_srli_epi32 as shift_right, _mm256_sub_epi32 as subtract, *,
};

use bytemuck::must_cast;

use super::panel::*;
use super::plain::DEPTH;

super::vector::vector_kernel!("avx2");

/// `a + b`, which may need 33 bits, cut toward zero to f32.
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn add_toward_zero(a: Words, b: Words) -> Floats {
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
