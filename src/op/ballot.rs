//! Completes a rank's ballot with what only the device knows: rates, logits and the sum of squares.

use super::*;
use crate::random::mix;

pub(crate) const BALLOT: &str = "ballot";

impl Ballot {
    /// What the kernel does, but for the squares. Each logit comes with the tensor to name if it is bad.
    pub fn complete(
        &mut self,
        tensors: &[TensorRates],
        rates: &[f64],
        logits: impl Iterator<Item = (f32, u32)>,
    ) {
        for (tensor, own) in (0..).zip(tensors) {
            let Some(&rate) = rates.get(own.rate_index as usize) else { continue };
            self.digest ^= mix(mix(tensor) ^ rate.to_bits());
            if !(rate >= 0.0 && (rate as f32).is_finite()) {
                self.fault = Fault::BadRate as u32;
            }
        }
        let bad = logits.filter(|(logit, _)| logit.is_nan() || *logit == f32::INFINITY);
        self.verdict = bad.fold(self.verdict, |first, (_, tensor)| first.min(tensor));
    }
}
