//! From all ranks' ballots to the verdict, the step counts, and the numbers that the step reads.

use super::*;
use crate::random::mix;

pub(crate) const VERDICT: &str = "verdict";

/// What the ballots come to.
pub(crate) struct Tally {
    verdict: u32,
    /// A [`Fault`], or 0.
    pub fault: u32,
    norm: f64,
}

impl Tally {
    pub fn of(ballots: &[Ballot]) -> Self {
        let fault = |ballot: &Ballot| {
            let differs = ballot.digest != ballots[0].digest;
            ballot.fault.max(if differs { Fault::Disagreement as u32 } else { 0 })
        };
        let squares = ballots.iter().map(|it| SquareSum::pack(bytemuck::bytes_of(&it.squares)));
        let sum = squares.fold(SquareSum::default(), |sum, own| sum.add(&SquareSum::unpack(own)));
        Self {
            verdict: ballots.iter().map(|ballot| ballot.verdict).min().unwrap_or(NO_BAD_TENSOR),
            fault: ballots.iter().map(fault).max().unwrap_or(0),
            norm: sum.root(),
        }
    }

    pub fn status_after(&self, before: Status) -> Status {
        let skipped_steps = before.skipped_steps + u64::from(self.verdict != NO_BAD_TENSOR);
        Status { grad_norm: self.norm as f32, verdict: self.verdict, skipped_steps }
    }

    /// Counts one tensor's step and gives it its numbers, or marks it as skipped.
    pub fn apply(
        &self,
        (own, rates): (&TensorRates, &[f64]),
        steps: &mut u64,
        scalars: &mut StepScalars,
        options: &mut StepOptions,
    ) {
        if self.verdict != NO_BAD_TENSOR || self.fault != 0 || own.has_gradient == 0 {
            options.gradient_factor = StepOptions::SKIPPED;
            return;
        }
        *steps += 1;
        let lr = rates.get(own.rate_index as usize).copied().unwrap_or(own.rates.lr);
        Rates { lr, ..own.rates }.write(*steps, scalars);
        options.rounding_key = mix(own.rounding_base ^ *steps);
        if own.max_grad_norm != 0.0 {
            options.gradient_factor = clip_factor(own.max_grad_norm, self.norm);
        }
    }
}
