//! The vector kernel with AVX-512: a row of a tile is one vector of 16 lanes.

use std::arch::x86_64::{
    __m512 as Floats, __m512i as Words, _mm512_add_epi32 as add,
    _mm512_adds_epu8 as saturating_add_bytes, _mm512_and_si512 as and,
    _mm512_cvttps_epi32 as truncate, _mm512_min_epu8 as min_bytes,
    _mm512_min_epu32 as min_unsigned, _mm512_mul_ps as multiply, _mm512_set1_epi32 as splat_words,
    _mm512_set1_ps as splat_floats, _mm512_slli_epi32 as shift_left,
    _mm512_srli_epi32 as shift_right, _mm512_sub_epi32 as subtract, *,
};

use bytemuck::must_cast;

use super::panel::*;
use super::plain::DEPTH;

super::vector::vector_kernel!("avx512f,avx512bw");

/// `a + b`, which may need 33 bits, cut toward zero to f32. `b` is below 2^26 in size.
#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
fn add_toward_zero(a: Words, b: Words) -> Floats {
    // A sum that has wrapped around is still near 2^31 in size, which few others are.
    let sum = add(a, b);
    if _mm512_cmplt_epi32_mask(add(sum, splat_words(1 << 30)), splat_words(0)) == 0 {
        return _mm512_cvt_roundepi32_ps::<{ _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC }>(sum);
    }
    let [a, b]: [[__m256i; 2]; 2] = [must_cast(a), must_cast(b)];
    must_cast([super::avx2::add_toward_zero(a[0], b[0]), super::avx2::add_toward_zero(a[1], b[1])])
}
