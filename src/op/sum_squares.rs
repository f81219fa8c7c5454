//! The block sums of d², for a matrix or a shard that the momentum kernel did not add up.

use half::bf16;

use super::*;

/// Of one block's sum, and of the pair of factors that a matrix's sums give.
pub(crate) const SUM_BYTES: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct SumSquares {
    pub source: Place,
    pub count: usize,
    /// The byte of the scratch where the sums go.
    pub sums: usize,
}

cuda_struct! {
    pub(crate) struct SumSquaresItem {
        extent: BlockRange,
        source: PlaceRef,
        sums: u64,
    }
}

impl Item for SumSquares {
    const KERNEL: &'static str = "sum_squares";
    type Arguments = SumSquaresItem;

    fn len(&self) -> usize {
        self.count
    }

    fn arguments(&self, extent: BlockRange) -> SumSquaresItem {
        SumSquaresItem { extent, source: self.source.into(), sums: self.sums as u64 }
    }

    fn accesses(&self, all: &mut Accesses) {
        all.place(READ, self.source, self.count);
        all.bytes(WRITE, Arena::Scratch, self.sums, self.count.div_ceil(BLOCK) * SUM_BYTES);
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        write_block_sums(host, self.sums, &host.load(self.source, self.count)?)
    }
}

pub(super) fn write_block_sums(host: &dyn Host, start: usize, d: &[f32]) -> Result<()> {
    let square = |&d: &f32| bf16::from_f32(d).to_f64() * bf16::from_f32(d).to_f64();
    let sum = |block: &[f32]| tree_sum(block.chunks(4).map(|quad| quad.iter().map(square)));
    host.write_scratch(start, bytemuck::cast_slice(&d.chunks(BLOCK).map(sum).collect::<Vec<_>>()))
}

/// As `cuda/tree_sum.cuh`: each lane in turn adds one run of values, and then neighbours are added
/// in pairs.
pub(super) fn tree_sum(runs: impl Iterator<Item = impl IntoIterator<Item = f64>>) -> f64 {
    let mut lanes = [0.0; LANES];
    for (turn, run) in runs.enumerate() {
        run.into_iter().for_each(|value| lanes[turn % LANES] += value);
    }
    add_neighbours(lanes)
}

/// As `cuda/norm.cuh`: adds neighbours in pairs, until one sum is left.
pub(super) fn add_neighbours<const N: usize>(mut lanes: [f64; N]) -> f64 {
    for distance in (0..N.ilog2()).map(|level| 1 << level) {
        (0..N).step_by(2 * distance).for_each(|lane| lanes[lane] += lanes[lane + distance]);
    }
    lanes[0]
}
