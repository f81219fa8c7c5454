//! The structs of `cuda/decision.cuh`, with which ranks decide on a step without their hosts.
//!
//! Each rank fills in a ballot after its guard, and sends it to all others. From the same ballots
//! each then works out the same verdict, and the numbers that the step's kernels read.

use super::{Rates, SquareSum, cuda_struct};

/// The verdict when every gradient is good.
pub(crate) const NO_BAD_TENSOR: u32 = u32::MAX;

/// What keeps a step from being taken, other than the guard. The highest is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub(crate) enum Fault {
    Disagreement = 1,
    BadRate,
    Refusal,
}

cuda_struct! {
    pub(crate) struct Ballot {
        /// The first bad tensor. The guard's kernel lowers it.
        verdict: u32,
        /// A [`Fault`], or 0.
        fault: u32,
        /// Of all that must be the same on every rank.
        digest: u64,
        squares: [u64; SquareSum::WORDS],
    }
}

cuda_struct! {
    /// What the host reads when it wants to know how the steps went.
    pub(crate) struct Status {
        /// These two are of the last step.
        grad_norm: f32,
        verdict: u32,
        skipped_steps: u64,
    }
}

cuda_struct! {
    pub(crate) struct TensorRates {
        rates: Rates,
        /// Which of [`Decision::rates`] takes the place of its `lr`, or else `NO_INDEX`.
        rate_index: u64,
        /// 0 if it is not clipped.
        max_grad_norm: f64,
        rounding_base: u64,
        has_gradient: u64,
    }
}

cuda_struct! {
    /// How one of QK-clip's factors follows from the logits.
    pub(crate) struct ClipRule {
        /// A run of [`Decision::clip_logits`], which lists the logits whose largest counts.
        first: u32,
        count: u32,
        /// 0 if the rows take the factor's square root.
        is_whole: u32,
    }
}

cuda_struct! {
    /// The parameter of both kernels.
    pub(crate) struct Decision {
        /// This rank's comes first.
        ballots: u64,
        status: u64,
        /// A word of pinned memory, which the host can look at without waiting.
        fault: u64,
        /// These four have an entry for each tensor.
        steps: u64,
        tensors: u64,
        scalars: u64,
        options: u64,
        rates: u64,
        /// The rank's sum of squares, or 0 if it has no share in the norm.
        squares: u64,
        logits: u64,
        /// For each logit, the tensor that is named if it is bad.
        logit_tensors: u64,
        clip_rules: u64,
        clip_logits: u64,
        clip_factors: u64,
        clip_threshold: f64,
        ranks: u32,
        tensor_count: u32,
        /// These two are 0 in a step without QK-clip.
        logit_count: u32,
        clip_count: u32,
    }
}
