//! The guard, and in the same pass the gradient's sum of squares, in a form that has no order.

use serde::{Deserialize, Serialize};

use super::*;

const DIGIT_BITS: i32 = 22;
const PLACES: usize = 27;
/// The places that count, from the highest that has a digit.
const KEPT: usize = 4;
/// The exponent of the lowest place's unit.
const LOWEST: i32 = -320;
/// The two words after the places, which are not zero if there was such a value.
const INFINITIES: usize = PLACES;
const NANS: usize = PLACES + 1;
const WORDS: usize = PLACES + 2;
const SUM_BITS: u32 = 59;

/// Adds to the words at the start of the scratch, which [`SquareSum`] makes sense of.
#[derive(Clone, Debug)]
pub(crate) struct GradNorm {
    pub span: Span,
    /// Whether it is the guard too.
    pub guards: bool,
}

cuda_struct! {
    pub(crate) struct GradNormItem {
        extent: BlockRange,
        span: SpanRef,
        guards: u64,
    }
}

impl Item for GradNorm {
    const KERNEL: &'static str = "grad_norm";
    type Arguments = GradNormItem;

    fn len(&self) -> usize {
        self.span.elements.len()
    }

    fn arguments(&self, extent: BlockRange) -> GradNormItem {
        GradNormItem { extent, span: SpanRef::new(&self.span, &[]), guards: self.guards.into() }
    }

    fn second_parameter(at: &Addresses) -> Option<u64> {
        Some(at.verdict)
    }

    fn accesses(&self, all: &mut Accesses) {
        all.span(READ, &self.span, Role::Gradient);
        all.bytes(WRITE, Arena::Scratch, 0, SquareSum::BYTES);
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        if self.guards {
            Guard(self.span.clone()).run(host)?;
        }
        let mut words: Vec<u64> = host.read_values(0, WORDS)?;
        for g in host.load_span(&self.span, Role::Gradient)? {
            if !g.is_finite() {
                words[if g.is_nan() { NANS } else { INFINITIES }] = 1;
                continue;
            }
            let lowest_place = (g.abs().to_bits() >> 23) as i32 / (DIGIT_BITS / 2);
            let scaled = g * power_of_two(127 - lowest_place * (DIGIT_BITS / 2)) as f32;
            let mut left = scaled * scaled;
            for word in words[lowest_place as usize..][..KEPT].iter_mut().rev() {
                *word += left as u64;
                left = left.fract() * (1 << DIGIT_BITS) as f32;
            }
        }
        host.write_values(0, &words)
    }
}

/// A sum of squares, as the sum of the digits at each place. Any order of adding gives the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SquareSum([u128; WORDS]);

impl SquareSum {
    /// That the kernel adds to.
    pub const WORDS: usize = WORDS;
    pub const BYTES: usize = WORDS * size_of::<u64>();

    /// The highest of the kernel's words that are not zero, each with its number in its top bits. That
    /// leaves room for the digits of 2³⁷ elements on one rank.
    pub fn pack(bytes: &[u8]) -> [u64; KEPT] {
        let words: [u64; WORDS] = bytemuck::pod_read_unaligned(bytes);
        let mut highest = (0..WORDS).rev().filter(|&number| words[number] != 0);
        [(); KEPT].map(|()| highest.next().map_or(0, |at| (at as u64) << SUM_BITS | words[at]))
    }

    pub fn unpack(packed: [u64; KEPT]) -> Self {
        let is_at = |number| move |word: &&u64| **word >> SUM_BITS == number as u64;
        let sum = |number| packed.iter().find(is_at(number)).map_or(0, |it| it % (1 << SUM_BITS));
        Self(std::array::from_fn(|number| sum(number).into()))
    }

    /// Drops the places that do not count. What they hold depends on how the values were grouped.
    pub fn add(self, other: &Self) -> Self {
        let mut sum = Self(std::array::from_fn(|word| self.0[word] + other.0[word]));
        let lowest = sum.lowest_kept();
        sum.0[..lowest].fill(0);
        sum
    }

    pub fn root(&self) -> f64 {
        if self.0[PLACES..] != [0, 0] {
            return if self.0[NANS] != 0 { f64::NAN } else { f64::INFINITY };
        }
        let value =
            |place: usize| self.0[place] as f64 * power_of_two(LOWEST + DIGIT_BITS * place as i32);
        let kept = self.lowest_kept()..self.lowest_kept() + KEPT;
        kept.rev().fold(0.0, |sum, place| sum + value(place)).sqrt()
    }

    fn lowest_kept(&self) -> usize {
        let highest = self.0[..PLACES].iter().rposition(|&digits| digits != 0);
        highest.unwrap_or(0).saturating_sub(KEPT - 1)
    }
}

/// What gradients are multiplied by, as in PyTorch's `clip_grad_norm_`.
pub(crate) fn clip_factor(max_norm: f64, norm: f64) -> f32 {
    (max_norm / (norm + 1e-6)).min(1.0) as f32
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}
