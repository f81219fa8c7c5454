//! Element types, and the roundings between them.

use half::{bf16, f16};

use super::named;

named! {
    /// The type of a tensor's elements.
    "type", enum DType {
        /// IEEE single precision.
        F32 = "f32",
        /// Brain float.
        Bf16 = "bf16",
        /// IEEE half precision.
        F16 = "f16",
    }
}

impl DType {
    /// Bytes in one element.
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Widens little-endian elements onto the end of `values`.
    pub(crate) fn decode(self, bytes: &[u8], values: &mut Vec<f32>) {
        let halves = bytes.as_chunks().0.iter();
        match self {
            Self::F32 => values.extend(bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b))),
            Self::Bf16 => values.extend(halves.map(|&b| bf16::from_le_bytes(b).to_f32())),
            Self::F16 => values.extend(halves.map(|&b| f16::from_le_bytes(b).to_f32())),
        }
    }

    /// Rounds to nearest, ties to even. Every NaN becomes the one that the GPU writes.
    pub(crate) fn encode(self, values: &[f32], bytes: &mut [u8]) {
        fn each<const N: usize>(values: &[f32], bytes: &mut [u8], round: impl Fn(f32) -> [u8; N]) {
            let nan = std::array::from_fn(|index| if index == N - 1 { 0x7f } else { 0xff });
            for (element, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
                *element = if value.is_nan() { nan } else { round(value) };
            }
        }
        match self {
            Self::F32 => each(values, bytes, f32::to_le_bytes),
            Self::Bf16 => each(values, bytes, |value| bf16::from_f32(value).to_le_bytes()),
            Self::F16 => each(values, bytes, |value| f16::from_f32(value).to_le_bytes()),
        }
    }

    pub(crate) fn to_bytes(self, values: &[f32]) -> Vec<u8> {
        let mut bytes = vec![0; values.len() * self.bytes()];
        self.encode(values, &mut bytes);
        bytes
    }

    pub(crate) fn to_values(self, bytes: &[u8]) -> Vec<f32> {
        let mut values = Vec::new();
        self.decode(bytes, &mut values);
        values
    }
}
