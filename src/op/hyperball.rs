//! The two factors with which keep·W − rate·U is a step along U, scaled back to W's norm.

use super::*;

/// Of `keep` and `rate`.
pub(crate) const PAIR_BYTES: usize = 2 * size_of::<f32>();
const EPS: f64 = 1e-10;

/// One matrix.
#[derive(Clone, Debug)]
pub(crate) struct Hyperball {
    pub tensor: usize,
    pub lines: usize,
    /// The byte of the scratch where [`LineSums`] left its three lists.
    pub sums: usize,
    /// The bytes of the scratch to fill with copies of the pair.
    pub factors: Range<usize>,
}

cuda_struct! {
    pub(crate) struct HyperballItem {
        extent: BlockRange,
        tensor: u64,
        sums: u64,
        factors: u64,
        lines: u32,
        copies: u32,
    }
}

impl Item for Hyperball {
    const KERNEL: &'static str = "hyperball";
    type Arguments = HyperballItem;

    /// It takes one thread block.
    fn len(&self) -> usize {
        1
    }

    fn arguments(&self, extent: BlockRange) -> HyperballItem {
        let [tensor, sums, factors] =
            [self.tensor, self.sums, self.factors.start].map(|it| it as u64);
        let (lines, copies) = (self.lines as u32, (self.factors.len() / PAIR_BYTES) as u32);
        HyperballItem { extent, tensor, sums, factors, lines, copies }
    }

    fn accesses(&self, all: &mut Accesses) {
        all.bytes(READ, Arena::Scratch, self.sums, 3 * self.lines * SUM_BYTES);
        all.bytes(WRITE, Arena::Scratch, self.factors.start, self.factors.len());
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        let sums: Vec<f64> = host.read_values(self.sums, 3 * self.lines)?;
        let total = |kind| tree_sum(sums[kind * self.lines..][..self.lines].iter().map(|&it| [it]));
        let [uu, wu, ww] = std::array::from_fn(total);
        // Unlike `max`, this passes a NaN on.
        let at_least = |value: f64, least: f64| if value < least { least } else { value };
        let radius = ww.sqrt();
        let step = host.scalars(self.tensor).lr * radius / at_least(uu.sqrt(), EPS);
        let moved = at_least(ww - 2.0 * step * wu + step * step * uu, 0.0).sqrt();
        let keep = radius / at_least(moved, EPS);
        let pairs = vec![[keep as f32, (keep * step) as f32]; self.factors.len() / PAIR_BYTES];
        host.write_values(self.factors.start, &pairs)
    }
}
