//! What each operation reads and writes.

use std::ops::Range;

use super::{Arena, Matrices, Place, Role, SCALAR_BYTES, Slot, Span, Work};
use crate::kernel::BLOCK;

/// An arena or the pinned pool, in bytes, or one of a tensor's buffers, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Buffer {
    Workspace(Arena),
    Pinned,
    Tensor(usize, Role),
}

#[derive(Clone, Debug)]
pub(super) struct Access {
    pub buffer: Buffer,
    pub range: Range<usize>,
    pub writes: bool,
}

const READ: bool = false;
const WRITE: bool = true;

#[derive(Default)]
struct Accesses(Vec<Access>);

impl Accesses {
    fn arena(&mut self, writes: bool, arena: Arena, start: usize, len: usize) {
        self.0.push(Access { buffer: Buffer::Workspace(arena), range: start..start + len, writes });
    }

    fn bytes(&mut self, writes: bool, start: usize, len: usize) {
        self.arena(writes, Arena::Scratch, start, len);
    }

    fn place(&mut self, writes: bool, place: Place, count: usize) {
        for run in place.runs(count) {
            match place.slot {
                Slot::Workspace(arena, dtype) => {
                    self.arena(writes, arena, run.start * dtype.bytes(), run.len() * dtype.bytes())
                }
                Slot::Tensor(tensor, role) => {
                    self.0.push(Access { buffer: Buffer::Tensor(tensor, role), range: run, writes })
                }
            }
        }
    }

    fn span(&mut self, writes: bool, span: &Span, role: Role) {
        self.place(writes, span.place(role), span.elements.len());
    }

    /// A master copy that the tensor does not have is listed too, which does no harm.
    fn weights(&mut self, span: &Span) {
        self.span(WRITE, span, Role::Weight);
        self.span(WRITE, span, Role::Master);
    }

    fn sums(&mut self, start: usize, count: usize) {
        self.bytes(WRITE, start, count.div_ceil(BLOCK) * SCALAR_BYTES);
    }

    fn matrices(&mut self, writes: bool, matrices: Matrices, batch: usize) {
        let count = matrices.rows * matrices.columns;
        (0..batch).for_each(|index| self.place(writes, matrices.matrix(index), count));
    }
}

impl Work {
    /// A buffer that is changed in place is listed as written only.
    pub(super) fn accesses(&self) -> Vec<Access> {
        let mut all = Accesses::default();
        match self {
            Self::Momentum(items) => items.iter().for_each(|item| {
                let count = item.span.elements.len();
                all.span(READ, &item.span, Role::Gradient);
                all.span(WRITE, &item.span, Role::Momentum);
                item.direction.into_iter().for_each(|direction| all.place(WRITE, direction, count));
                item.sums.into_iter().for_each(|sums| all.sums(sums, count));
            }),
            Self::SumSquares(items) => items.iter().for_each(|item| {
                all.place(READ, item.source, item.count);
                all.sums(item.sums, item.count);
            }),
            Self::Norms(norms) => {
                all.bytes(READ, norms.sums, norms.matrices * norms.blocks * SCALAR_BYTES);
                all.bytes(WRITE, norms.factors, norms.matrices * SCALAR_BYTES);
            }
            Self::Normalise { moves, .. } | Self::Copy(moves) => {
                if let Self::Normalise { factors, .. } = self {
                    all.bytes(READ, *factors, moves.len() * SCALAR_BYTES);
                }
                for item in moves {
                    all.place(READ, item.source, item.count);
                    all.place(WRITE, item.target, item.count);
                }
            }
            Self::Product(product) => {
                let inputs = [product.a, product.b].into_iter().chain(product.c.map(|(_, c)| c));
                inputs.for_each(|input| all.matrices(READ, input, product.batch));
                let outputs = [product.d].into_iter().chain(product.shifted.map(|(_, q)| q));
                outputs.for_each(|output| all.matrices(WRITE, output, product.batch));
            }
            Self::Update(items) => items.iter().for_each(|item| {
                all.place(READ, item.source, item.span.elements.len());
                all.weights(&item.span);
            }),
            Self::AdamW(spans) => spans.iter().for_each(|span| {
                all.span(READ, span, Role::Gradient);
                all.span(WRITE, span, Role::Momentum);
                all.span(WRITE, span, Role::Variance);
                all.weights(span);
            }),
            Self::QkClip(items) => items.iter().for_each(|item| all.weights(&item.span)),
            Self::Reduce(reduce) => {
                for term in 0..reduce.terms {
                    let start = reduce.source.start + term * reduce.stride;
                    all.place(READ, Place { start, ..reduce.source }, reduce.count);
                }
                all.place(WRITE, reduce.target, reduce.count);
            }
            Self::Exchange(exchange) => {
                for (writes, messages) in [(READ, &exchange.sends), (WRITE, &exchange.receives)] {
                    for bytes in messages.iter().map(|message| &message.bytes) {
                        all.arena(writes, Arena::Exchange, bytes.start, bytes.len());
                    }
                }
            }
            Self::Fetch(transfers) | Self::WriteBack(transfers) => {
                let fetches = matches!(self, Self::Fetch(_));
                for transfer in transfers {
                    all.arena(fetches, Arena::Staging, transfer.staging, transfer.pinned.len());
                    let range = transfer.pinned.clone();
                    all.0.push(Access { buffer: Buffer::Pinned, range, writes: !fetches });
                }
            }
        }
        all.0
    }
}
