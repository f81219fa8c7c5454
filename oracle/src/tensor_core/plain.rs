//! The model in its plain form.

use ndarray::{ArrayView1, Axis};

use crate::Format;

/// Products in one tensor-core instruction.
pub const DEPTH: usize = 16;

/// A generation of tensor cores, by the way it rounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TensorCore {
    /// Hopper and Blackwell.
    #[default]
    Hopper,
    /// Ampere and Ada.
    Ampere,
}

/// All that differs between generations.
pub(super) struct Adder {
    /// The products that are added at once. An instruction with more takes them in turn.
    pub products: usize,
    /// Bits that a term keeps below the largest exponent.
    pub kept_bits: i32,
    /// The least that the largest exponent is taken to be.
    lowest_exponent: i32,
}

impl TensorCore {
    pub(super) const fn adder(self) -> Adder {
        match self {
            Self::Hopper => Adder { products: 16, kept_bits: 25, lowest_exponent: -133 },
            Self::Ampere => Adder { products: 8, kept_bits: 24, lowest_exponent: -132 },
        }
    }

    /// One instruction: `c + a[0]·b[0] + ... + a[15]·b[15]`, for operands of the given format.
    pub fn block(self, a: &[f32; DEPTH], b: &[f32; DEPTH], c: f32, operand: Format) -> f32 {
        let adder = self.adder();
        let turns = a.chunks(adder.products).zip(b.chunks(adder.products));
        turns.fold(c, |c, (a, b)| adder.add(a, b, c, operand))
    }

    /// A long product: [`Self::block`] applied in ascending order from zero, the last one padded
    /// with zeros.
    ///
    /// # Panics
    /// If the lengths differ.
    pub fn dot(self, a: ArrayView1<f32>, b: ArrayView1<f32>, operand: Format) -> f32 {
        assert_eq!(a.len(), b.len(), "the operands of a product must have one length");
        let padded = |x: ArrayView1<f32>| std::array::from_fn(|k| x.get(k).copied().unwrap_or(0.0));
        let blocks = a.axis_chunks_iter(Axis(0), DEPTH).zip(b.axis_chunks_iter(Axis(0), DEPTH));
        blocks.fold(0.0, |c, (a, b)| self.block(&padded(a), &padded(b), c, operand))
    }
}

impl Adder {
    fn add(&self, a: &[f32], b: &[f32], c: f32, operand: Format) -> f32 {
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
        let largest = non_zero.map(|(_, exponent)| exponent).fold(self.lowest_exponent, i32::max);
        let unit = power_of_two(largest - self.kept_bits);
        let units: i64 = terms().map(|(value, _)| (value / unit) as i64).sum();
        toward_zero(units as f64 * unit)
    }
}

/// [`TensorCore::block`] on Hopper.
pub fn block(a: &[f32; DEPTH], b: &[f32; DEPTH], c: f32, operand: Format) -> f32 {
    TensorCore::Hopper.block(a, b, c, operand)
}

/// [`TensorCore::dot`] on Hopper.
///
/// # Panics
/// If the lengths differ.
pub fn dot(a: ArrayView1<f32>, b: ArrayView1<f32>, operand: Format) -> f32 {
    TensorCore::Hopper.dot(a, b, operand)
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
