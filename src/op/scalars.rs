//! The numbers that change from step to step without a new plan.

use super::abi::{CudaType, cuda_struct};
use crate::Options;
use crate::model::parts;
use crate::random::{mix, mix_lea};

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

cuda_struct! {
    /// What the scalars that depend on the rate or the step's number are worked out from.
    pub(crate) struct Rates {
        lr: f64,
        weight_decay: f64,
        /// The rate is divided by this one's bias correction. A rule without one has 0.
        beta1: f64,
        beta2: f64,
        /// Where in [`StepScalars::rule`] the root of that one's goes, or else [`NO_INDEX`].
        correction_word: u64,
    }
}

/// Stands for an index that is absent.
pub(crate) const NO_INDEX: u64 = u64::MAX;

impl Rates {
    /// `step` is 1 on a tensor's first step.
    pub fn write(&self, step: u64, scalars: &mut StepScalars) {
        // By squaring, from the highest bit, because `pow` differs between platforms.
        let bias = |beta: f64| {
            let bits = (0..=step.ilog2()).rev().map(|bit| step >> bit & 1 == 1);
            1.0 - bits
                .fold(1.0, |power, set| if set { power * power * beta } else { power * power })
        };
        scalars.lr = self.lr / bias(self.beta1);
        scalars.decay = (1.0 - self.lr * self.weight_decay) as f32;
        if let Some(word) = scalars.rule.get_mut(self.correction_word as usize) {
            *word = (bias(self.beta2).sqrt() as f32).to_bits();
        }
    }
}

impl StepScalars {
    pub fn new<T: CudaType>(rates: Rates, step: u64, guard_limit: f32, own: T) -> Self {
        const { assert!(size_of::<T>() <= 4 * RULE_WORDS) };
        let mut scalars = Self { guard_limit, ..bytemuck::Zeroable::zeroed() };
        bytemuck::bytes_of_mut(&mut scalars.rule)[..size_of::<T>()]
            .copy_from_slice(bytemuck::bytes_of(&own));
        rates.write(step, &mut scalars);
        scalars
    }

    /// The struct that [`Self::new`] was given.
    pub fn rule_as<T: CudaType>(&self) -> T {
        bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&self.rule)[..size_of::<T>()])
    }
}

cuda_struct! {
    /// What a tensor's options add to its step. They are apart from [`StepScalars`], whose layout
    /// kernels from earlier releases rely on.
    pub(crate) struct StepOptions {
        rounding_key: u64,
        /// Where the rank's block lies in the whole tensor. The CUDA backend fills these two in.
        origin: u64,
        strides: u32,
        /// What each gradient is multiplied by as it is read, or else [`StepOptions::SKIPPED`].
        gradient_factor: f32,
        cautious: u32,
        stochastic: u32,
        /// Numbers of a stage's choosing.
        stage: [f32; 2],
    }
}

/// Which of a tensor's two streams of random bits.
#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Weight,
    Momentum,
}

impl Default for StepOptions {
    fn default() -> Self {
        Self { gradient_factor: 1.0, ..bytemuck::Zeroable::zeroed() }
    }
}

impl StepOptions {
    /// No factor is negative. This one tells the kernels to leave the tensor as it is.
    pub const SKIPPED: f32 = -1.0;

    /// A tensor's key for stochastic rounding, before the step's number is mixed in.
    pub fn rounding_base(options: &Options, name: &str) -> u64 {
        if !options.stochastic_rounding {
            return 0;
        }
        // A wrapper such as DDP adds to a name, and must not change the bits.
        let name = parts(name).join(".");
        let name = name.trim_start_matches("module.").bytes();
        name.fold(mix(options.rounding_seed), |key, byte| mix(key ^ u64::from(byte)))
    }

    /// `step` is 1 on the tensor's first step.
    pub fn new(options: &Options, name: &str, step: u64) -> Self {
        let key = || mix(Self::rounding_base(options, name) ^ step);
        Self {
            rounding_key: if options.stochastic_rounding { key() } else { 0 },
            cautious: options.cautious_weight_decay.into(),
            stochastic: options.stochastic_rounding.into(),
            ..Self::default()
        }
    }

    pub fn is_skipped(&self) -> bool {
        self.gradient_factor < 0.0
    }

    /// W·decay, unless decay is cautious and the update moves W away from zero.
    pub fn decayed(&self, w: f32, decay: f32, u: f32) -> f32 {
        if self.cautious != 0 && u * w < 0.0 { w } else { w * decay }
    }

    /// To bf16, for the element at this position of the whole tensor.
    pub fn round_stochastically(&self, value: f32, stream: Stream, position: usize) -> f32 {
        let counter = self.rounding_key.wrapping_add(2 * (position as u64 / 4) + stream as u64);
        let bits = (mix_lea(counter) >> (position % 4 * 16)) as u16;
        let rounded = value.to_bits().wrapping_add(bits.into()) & 0xffff_0000;
        if value.is_nan() { value } else { f32::from_bits(rounded) }
    }
}
