//! The arguments of `cuda/passes.cuh`, with which a product kernel runs other batches' passes.

use bytemuck::Zeroable;

use crate::op::*;

/// Tickets drawn, tickets finished and warps finished.
pub(super) const PASS_COUNTERS: usize = 3;

cuda_struct! {
    pub(super) struct PassMatrix {
        tensor: u64,
        start: u64,
        scale: f64,
    }
}

cuda_struct! {
    pub(super) struct PassBatch {
        matrices: u64,
        x: u64,
        count: u32,
        blocks: u32,
    }
}

cuda_struct! {
    pub(super) struct Passes {
        bindings: BindingPointers,
        previous: PassBatch,
        next: PassBatch,
        sums: u64,
        factors: u64,
        eps: f64,
        counters: u64,
    }
}

/// [`Passes`], with addresses that count from the start of the tables or of the scratch.
#[derive(Clone, Copy)]
pub(super) struct UnboundPasses {
    passes: Passes,
    /// The byte of the scratch where each matrix of the previous batch has its keep and rate.
    update_factors: Option<usize>,
}

impl UnboundPasses {
    /// Of the operations that `plan/overlap.rs` puts beside one iteration, or `None` if the kernel does
    /// not know one of them.
    pub fn new(works: &[&Work], tables: &mut Tables) -> Option<Self> {
        let (mut passes, mut update_factors) = (Passes::zeroed(), None);
        let mut batch = |matrices: Vec<PassMatrix>, len: usize| PassBatch {
            matrices: 8 * tables.add(bytemuck::cast_slice(&matrices)) as u64,
            x: 0,
            count: matrices.len() as u32,
            blocks: (len / BLOCK) as u32,
        };
        let matrix = |tensor: usize, start: usize, scale| PassMatrix {
            tensor: tensor as u64,
            start: start as u64,
            scale,
        };
        for work in works {
            match work {
                Work::Update(items) => {
                    let all = items
                        .iter()
                        .map(|it| matrix(it.span.tensor, it.span.elements.start, it.scale));
                    let x = 2 * items[0].source.start as u64;
                    passes.previous = PassBatch { x, ..batch(all.collect(), items[0].len()) };
                }
                Work::HyperballUpdate(items) => {
                    let all =
                        items.iter().map(|it| matrix(it.span.tensor, it.span.elements.start, 0.0));
                    let x = 2 * items[0].source.start as u64;
                    passes.previous = PassBatch { x, ..batch(all.collect(), items[0].len()) };
                    update_factors = Some(size_of::<f32>() * items[0].factors.place.start);
                }
                Work::Momentum(items) => {
                    let all =
                        items.iter().map(|it| matrix(it.span.tensor, it.span.elements.start, 0.0));
                    passes.next = batch(all.collect(), items[0].len());
                }
                Work::Norms(norms) => {
                    (passes.sums, passes.factors) = (norms.sums as u64, norms.factors as u64);
                    passes.eps = norms.eps;
                }
                Work::Normalise(it) => passes.next.x = 2 * it.moves[0].target.start as u64,
                _ => return None,
            }
        }
        Some(Self { passes, update_factors })
    }

    /// Its counters are those from this one on. The address is that of the update's factors, or 0.
    pub fn bound(self, at: &Addresses, first_counter: usize) -> (Passes, u64) {
        let Self { passes, update_factors } = self;
        let batch = |it: PassBatch| PassBatch {
            matrices: at.tables + it.matrices,
            x: at.scratch + it.x,
            ..it
        };
        let bound = Passes {
            bindings: at.bindings,
            previous: batch(passes.previous),
            next: batch(passes.next),
            sums: at.scratch + passes.sums,
            factors: at.scratch + passes.factors,
            counters: at.counters + (first_counter * size_of::<u32>()) as u64,
            ..passes
        };
        (bound, update_factors.map_or(0, |byte| at.scratch + byte as u64))
    }
}
