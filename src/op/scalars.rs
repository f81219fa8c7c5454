//! The numbers that change from step to step without a new plan.

use super::abi::{CudaType, cuda_struct};

const RULE_WORDS: usize = 7;

cuda_struct! {
    /// One tensor's numbers for one step. They are worked out in f64 and rounded once.
    pub(crate) struct StepScalars {
        lr: f64,
        /// What weight decay multiplies the weight by.
        decay: f32,
        /// The largest gradient that the guard lets through.
        guard_limit: f32,
        /// A struct of the rule's choosing, which its kernels read.
        rule: [u32; RULE_WORDS],
        /// `Settings::follow_weights`, as 0 or 1.
        follow_weights: u32,
    }
}

impl StepScalars {
    pub fn new<T: CudaType>(lr: f64, decay: f64, guard_limit: f32, own: T) -> Self {
        const { assert!(size_of::<T>() <= 4 * RULE_WORDS) };
        let mut rule = [0; RULE_WORDS];
        bytemuck::bytes_of_mut(&mut rule)[..size_of::<T>()]
            .copy_from_slice(bytemuck::bytes_of(&own));
        Self { lr, decay: decay as f32, guard_limit, rule, follow_weights: 0 }
    }

    /// The struct that [`Self::new`] was given.
    pub fn rule_as<T: CudaType>(&self) -> T {
        bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&self.rule)[..size_of::<T>()])
    }
}
