//! Adds the ranks' gradients in f32, in rank order, and divides the sum.

use super::*;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Reduce {
    /// The first term. Each of the others is `stride` elements after the one before.
    pub source: Place,
    pub stride: usize,
    pub terms: usize,
    pub divisor: f32,
    pub target: Place,
    pub count: usize,
}

cuda_struct! {
    pub(crate) struct ReduceItem {
        extent: BlockRange,
        source: PlaceRef,
        target: PlaceRef,
        stride: u64,
        terms: u32,
        divisor: f32,
    }
}

impl Reduce {
    pub fn term(&self, rank: usize) -> Place {
        Place { start: self.source.start + rank * self.stride, ..self.source }
    }
}

impl Item for Reduce {
    const KERNEL: &'static str = "reduce";
    type Arguments = ReduceItem;

    fn len(&self) -> usize {
        self.count
    }

    fn arguments(&self, extent: BlockRange) -> ReduceItem {
        let (source, target, divisor) = (self.source.into(), self.target.into(), self.divisor);
        let (stride, terms) = (self.stride as u64, self.terms as u32);
        ReduceItem { extent, source, target, stride, terms, divisor }
    }

    fn accesses(&self, all: &mut Accesses) {
        (0..self.terms).for_each(|rank| all.place(READ, self.term(rank), self.count));
        all.place(WRITE, self.target, self.count);
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        let mut sums = host.load(self.source, self.count)?;
        for rank in 1..self.terms {
            let term = host.load(self.term(rank), self.count)?;
            sums.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
        }
        sums.iter_mut().for_each(|sum| *sum /= self.divisor);
        host.store(self.target, &sums)
    }
}
