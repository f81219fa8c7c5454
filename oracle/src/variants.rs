//! What a step may add to plain Muon and AdamW: NorMuon, cautious decay, Hyperball and stochastic
//! rounding.

use ndarray::{Array2, ArrayView2, Axis};

use crate::Format;
use crate::normalise::tree_sum;

/// Keeps NorMuon and Hyperball from dividing by zero.
pub(crate) const EPS: f64 = 1e-10;
/// Partial sums that the elements of a row or a column are dealt out to.
const LINE_LANES: usize = 16;

/// The choices beyond a [`Rule`](crate::Rule). The default has none of them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Variants {
    /// Divides each row of U by its running size.
    pub normuon: Option<NorMuon>,
    /// Leaves weight decay out where it would work against the update.
    pub cautious: bool,
    /// Keeps each matrix at its norm, in place of decay and scale.
    pub hyperball: bool,
    /// The seed and the tensor's name, if bf16 weights and momentum are rounded stochastically.
    pub stochastic: Option<(u64, String)>,
}

/// The numbers of NorMuon.
#[derive(Clone, Copy, Debug)]
pub struct NorMuon {
    /// The factor of v.
    pub beta2: f64,
    /// v runs along a matrix's longer side, and not always along its rows.
    pub long: bool,
}

impl NorMuon {
    /// The axis that v runs along.
    pub(crate) fn axis(self, (rows, columns): (usize, usize)) -> Axis {
        Axis(usize::from(self.long && rows < columns))
    }

    /// Updates one matrix's v, and replaces U by N·‖U‖/‖N‖.
    pub(crate) fn apply(self, u: &mut Array2<f32>, v: &mut [f32], operand: Format) {
        let axis = self.axis(u.dim());
        let (sums, length) = (line_sums(u.view(), u.view(), axis), u.len() / v.len());
        for (v, sum) in v.iter_mut().zip(&sums) {
            let (q, gain) = ((sum / length as f64) as f32, (1.0 - self.beta2) as f32);
            *v = Format::F32.round(gain.mul_add(q, self.beta2 as f32 * *v));
        }
        let inverses: Vec<f64> = v.iter().map(|&v| 1.0 / (f64::from(v).sqrt() + EPS)).collect();
        let divided: Vec<f64> = sums.iter().zip(&inverses).map(|(sum, s)| sum * (s * s)).collect();
        let (before, after) = (tree_sum(&sums, 1), tree_sum(&divided, 1));
        let ratio = if after == 0.0 { 0.0 } else { (before / after).sqrt() };
        for (mut line, inverse) in u.axis_iter_mut(axis).zip(inverses) {
            line.mapv_inplace(|u| operand.round(u * (inverse * ratio) as f32));
        }
    }
}

/// Hyperball's `keep` and `rate`, with which a matrix becomes keep·W − rate·U.
pub(crate) fn hyperball(lr: f64, w: ArrayView2<f32>, u: ArrayView2<f32>) -> (f32, f32) {
    let [uu, wu, ww] = [(u.view(), u.view()), (w.view(), u.view()), (w.view(), w.view())]
        .map(|(a, b)| tree_sum(&line_sums(a, b, Axis(0)), 1));
    let at_least = |value: f64, least: f64| if value < least { least } else { value };
    let radius = ww.sqrt();
    let step = lr * radius / at_least(uu.sqrt(), EPS);
    let moved = at_least(ww - 2.0 * step * wu + step * step * uu, 0.0).sqrt();
    let keep = radius / at_least(moved, EPS);
    (keep as f32, (keep * step) as f32)
}

/// The sum of a·b over each row, or each column. Element k goes to lane k mod 16, each lane adds its
/// own in order, and then neighbours are added in pairs.
fn line_sums(a: ArrayView2<f32>, b: ArrayView2<f32>, axis: Axis) -> Vec<f64> {
    let lines = a.axis_iter(axis).zip(b.axis_iter(axis)).map(|(a, b)| {
        let mut sums = vec![0.0; LINE_LANES];
        for (k, (&a, &b)) in a.iter().zip(b).enumerate() {
            sums[k % LINE_LANES] += f64::from(a) * f64::from(b);
        }
        while sums.len() > 1 {
            sums = sums.chunks(2).map(|pair| pair[0] + pair[1]).collect();
        }
        sums[0]
    });
    lines.collect()
}

/// Which of a tensor's two streams of random bits.
#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Weight,
    Momentum,
}

impl Variants {
    /// W·decay, or W where cautious decay leaves it out.
    pub(crate) fn decayed(&self, w: f32, decay: f32, u: f32) -> f32 {
        if self.cautious && u * w < 0.0 { w } else { w * decay }
    }

    /// What rounds the element at an index of the tensor, on its way to this format. Unless rounding
    /// is stochastic, it leaves that to the format.
    pub(crate) fn rounding(
        &self,
        step: u64,
        stream: Stream,
        format: Format,
    ) -> impl Fn(usize, f32) -> f32 + use<> {
        let key =
            self.stochastic.as_ref().filter(|_| format == Format::Bf16).map(|(seed, name)| {
                split_mix(
                    name.bytes().fold(split_mix(*seed), |k, b| split_mix(k ^ u64::from(b))) ^ step,
                )
            });
        move |index, value| match key {
            Some(key) if !value.is_nan() => {
                let word = lea_mix(key.wrapping_add(2 * (index as u64 / 4) + stream as u64));
                let bits = (word >> (16 * (index % 4))) as u16;
                f32::from_bits((value.to_bits() + u32::from(bits)) & 0xffff_0000)
            }
            _ => value,
        }
    }
}

/// SplitMix64's output number `counter`, from a seed of zero.
fn split_mix(counter: u64) -> u64 {
    let mut z = counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

/// The same sequence, through Doug Lea's mixer in place of SplitMix64's.
fn lea_mix(counter: u64) -> u64 {
    let mut z = counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    z = (z ^ z >> 32).wrapping_mul(0xdaba_0b6e_b093_22e3);
    z = (z ^ z >> 32).wrapping_mul(0xdaba_0b6e_b093_22e3);
    z ^ z >> 32
}
