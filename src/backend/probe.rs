//! Finds which model of the tensor core a card rounds as, if any.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::{Bindings, Engine, KernelConfig};
use crate::op::{Form, Matrices, Product, Role, Slot, Work};
use crate::plan::Plan;
use crate::random::mix;
use crate::util::{digest, lock};
use crate::{DType, Device, Error, ProductKernel, Result, Tensor, TensorCore};

const ROWS: usize = 64;
const DEPTH: usize = 128;

/// A digest of what a device makes of a few awkward products.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Arithmetic(String);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Cpu(TensorCore),
    Gpu(usize),
}

impl Arithmetic {
    /// Measured once for each device.
    pub fn of(device: &Device) -> Result<Self> {
        static KNOWN: Mutex<BTreeMap<Key, Arithmetic>> = Mutex::new(BTreeMap::new());
        let key = device.gpu().map_or(Key::Cpu(device.emulated), |gpu| Key::Gpu(gpu.ordinal));
        let mut known = lock(&KNOWN);
        if let Some(arithmetic) = known.get(&key) {
            return Ok(arithmetic.clone());
        }
        let results = [multiply(device, DType::F16)?, multiply(device, DType::Bf16)?];
        let arithmetic = Self(digest(&[&results[0], &results[1]])[..16].into());
        Ok(known.entry(key).or_insert(arithmetic).clone())
    }

    /// In words, for ranks to compare.
    pub fn describe(&self) -> Result<String> {
        let name = self.tensor_core()?.map_or("unknown", TensorCore::name);
        Ok(format!("{name} tensor cores whose probe gives {}", self.0))
    }

    /// The model that gives these results, if one does.
    fn tensor_core(&self) -> Result<Option<TensorCore>> {
        for &tensor_core in TensorCore::ALL {
            if *self == Self::of(&Device::cpu().with_tensor_core(tensor_core)?)? {
                return Ok(Some(tensor_core));
            }
        }
        Ok(None)
    }
}

impl Device {
    /// Whose rounding its products follow. A GPU is probed the first time, and gives `None` if it
    /// rounds as no known generation does.
    pub fn tensor_core(&self) -> Result<Option<TensorCore>> {
        match self.gpu() {
            Some(_) => Arithmetic::of(self)?.tensor_core(),
            None => Ok(Some(self.emulated)),
        }
    }

    /// Makes the CPU give the bits of these tensor cores. A GPU cannot change how it rounds, so it is
    /// refused unless it has them.
    pub fn with_tensor_core(mut self, wanted: TensorCore) -> Result<Self> {
        if self.gpu().is_none() {
            self.emulated = wanted;
        }
        require_tensor_core(&self, self.tensor_core()?, wanted).map(|()| self)
    }
}

fn require_tensor_core(device: &Device, own: Option<TensorCore>, wanted: TensorCore) -> Result<()> {
    if own == Some(wanted) {
        return Ok(());
    }
    let own = own.map_or("no known generation", TensorCore::name);
    let reason =
        format!("{device} rounds as {own}, not as {wanted}; the cpu backend can follow either");
    Err(Error::option("tensor core", reason))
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

    #[test]
    fn the_probe_tells_the_models_apart_in_most_of_its_results() {
        let devices = [TensorCore::Hopper, TensorCore::Ampere]
            .map(|core| Device::cpu().with_tensor_core(core).unwrap());
        for operand in [DType::F16, DType::Bf16] {
            let [hopper, ampere] =
                devices.each_ref().map(|it| operand.to_values(&multiply(it, operand).unwrap()));
            let differing = hopper.iter().zip(&ampere).filter(|(a, b)| a != b).count();
            println!("{operand}: {differing} of {} differ", hopper.len());
            assert!(differing > hopper.len() / 2, "{differing}");
        }
        for device in devices {
            assert_eq!(Arithmetic::of(&device).unwrap().tensor_core(), Ok(Some(device.emulated)));
        }
        assert_eq!(Arithmetic("0".repeat(16)).tensor_core(), Ok(None));
    }

    #[test]
    fn a_card_with_other_tensor_cores_is_refused() {
        for (own, words) in [(Some(TensorCore::Hopper), "hopper"), (None, "no known generation")] {
            let error = require_tensor_core(&Device::cpu(), own, TensorCore::Ampere).unwrap_err();
            assert!(error.to_string().contains(&format!("as {words}, not as ampere")), "{error}");
        }
    }
}
