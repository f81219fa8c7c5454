//! Tests a card's tensor cores against the model. Generations other than Hopper may round otherwise.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::{Bindings, Engine, KernelConfig};
use crate::op::{Form, Matrices, Product, Role, Slot, Work};
use crate::plan::Plan;
use crate::random::mix;
use crate::util::{digest, lock};
use crate::{DType, Device, ProductKernel, Result, Tensor};

const ROWS: usize = 64;
const DEPTH: usize = 128;

/// A digest of what a device makes of a few awkward products.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Arithmetic(pub String);

impl Arithmetic {
    /// Measured once for each device.
    pub fn of(device: &Device) -> Result<Self> {
        static KNOWN: Mutex<BTreeMap<Option<usize>, Arithmetic>> = Mutex::new(BTreeMap::new());
        let (mut known, key) = (lock(&KNOWN), device.gpu().map(|gpu| gpu.ordinal));
        if let Some(arithmetic) = known.get(&key) {
            return Ok(arithmetic.clone());
        }
        let results = [multiply(device, DType::F16)?, multiply(device, DType::Bf16)?];
        let arithmetic = Self(digest(&[&results[0], &results[1]])[..16].into());
        Ok(known.entry(key).or_insert(arithmetic).clone())
    }

    /// Whether the device gives the CPU's bits.
    pub fn matches_model(device: &Device) -> Result<bool> {
        Ok(Self::of(device)? == Self::of(&Device::cpu())?)
    }
}

/// A·Bᵀ where the second half of K cancels the first. The exact result is zero, so what comes out
/// is nothing but the tensor core's rounding, large enough to survive the cut to 16 bits.
fn multiply(device: &Device, operand: DType) -> Result<Vec<u8>> {
    let value = |index: usize| {
        let (row, k) = (index / DEPTH, index % DEPTH);
        let bits = mix((row * DEPTH + k.min(DEPTH - 1 - k)) as u64);
        let sign = if row >= ROWS && k >= DEPTH / 2 { -1.0 } else { 1.0 };
        sign * f32::from(bits as i16) / f32::from(16u16 << ((bits >> 32) % 12))
    };
    let values: Vec<f32> = (0..2 * ROWS * DEPTH).map(value).collect();
    let input = Tensor::from_f32(device, operand, &[values.len()], &values)?;
    let output = Tensor::zeros(device, operand, &[ROWS, ROWS])?;

    let matrix = |role, at, len| Matrices::packed(Slot::Tensor(0, role), at, ROWS, len, len);
    let [a, b] = [0, ROWS * DEPTH].map(|start| matrix(Role::Gradient, start, DEPTH));
    let d = matrix(Role::Weight, 0, ROWS);
    let product = Product::new((0, "the probe"), Form::ApplyTall, operand, 1, [d, a, b]);

    let mut engine = Engine::new(device, KernelConfig::shipped(ProductKernel::Simple), 1, 0)?;
    let program = engine.prepare(Plan::of(Work::Product(Box::new(product))))?;
    engine.bind(&program, Bindings::input_and_output(&input, &output))?.execute(None)?;
    output.to_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_probe_shows_rounding_in_most_of_its_results() {
        for operand in [DType::F16, DType::Bf16] {
            let results = operand.to_values(&multiply(&Device::cpu(), operand).unwrap());
            let telling = results.iter().filter(|value| value.is_normal()).count();
            assert!(telling > results.len() / 2, "{telling}");
        }
    }
}
