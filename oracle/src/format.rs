//! The three storage types, and rounding to them.

use half::{bf16, f16};

/// A floating-point storage type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// IEEE single precision.
    F32,
    /// Brain float: 8 exponent bits, 7 fraction bits.
    Bf16,
    /// IEEE half precision: 5 exponent bits, 10 fraction bits.
    F16,
}

impl Format {
    /// The nearest value of this format, ties to even. Every NaN becomes the one that the GPU
    /// writes: all bits set but the sign.
    pub fn round(self, value: f32) -> f32 {
        match (self, value.is_nan()) {
            (Self::F32, false) => value,
            (Self::F32, true) => f32::from_bits(0x7fff_ffff),
            (Self::Bf16, false) => bf16::from_f32(value).to_f32(),
            (Self::Bf16, true) => bf16::from_bits(0x7fff).to_f32(),
            (Self::F16, false) => f16::from_f32(value).to_f32(),
            (Self::F16, true) => f16::from_bits(0x7fff).to_f32(),
        }
    }

    /// The exponent of a finite value of this format. A subnormal keeps the lowest normal one.
    pub(crate) fn exponent(self, value: f32) -> i32 {
        let lowest = if self == Self::F16 { -14 } else { -126 };
        (((value.to_bits() >> 23) & 0xff) as i32 - 127).max(lowest)
    }
}
