//! What each operation reads and writes.

use std::ops::Range;

use super::{Matrices, Place, Role, SCALAR_BYTES, Slot, Span, Work};
use crate::kernel::BLOCK;

/// The workspace, in bytes, or one of a tensor's buffers, in elements. A master copy counts as its
/// weight, and AdamW's second moment as its first, since they are only ever used together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Buffer {
    Workspace,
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
    fn bytes(&mut self, writes: bool, start: usize, len: usize) {
        self.0.push(Access { buffer: Buffer::Workspace, range: start..start + len, writes });
    }

    fn place(&mut self, writes: bool, place: Place, count: usize) {
        for run in place.runs(count) {
            match place.slot {
                Slot::Workspace(dtype) => {
                    self.bytes(writes, run.start * dtype.bytes(), run.len() * dtype.bytes())
                }
                Slot::Tensor(tensor, role) => {
                    self.0.push(Access { buffer: Buffer::Tensor(tensor, role), range: run, writes })
                }
            }
        }
    }

    fn span(&mut self, writes: bool, span: &Span, role: Role) {
        let place = Place::consecutive(Slot::Tensor(span.tensor, role), span.elements.start);
        self.place(writes, place, span.elements.len());
    }

    fn sums(&mut self, start: usize, count: usize) {
        self.bytes(WRITE, start, count.div_ceil(BLOCK) * SCALAR_BYTES);
    }

    fn matrices(&mut self, writes: bool, matrices: Matrices, batch: usize) {
        self.place(writes, matrices.matrix(0), batch * matrices.rows * matrices.columns);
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
                all.span(WRITE, &item.span, Role::Weight);
            }),
            Self::AdamW(spans) => spans.iter().for_each(|span| {
                all.span(READ, span, Role::Gradient);
                all.span(WRITE, span, Role::Momentum);
                all.span(WRITE, span, Role::Weight);
            }),
            Self::QkClip(items) => {
                items.iter().for_each(|item| all.span(WRITE, &item.span, Role::Weight))
            }
            Self::Exchange(exchange) => {
                exchange
                    .sends
                    .iter()
                    .for_each(|send| all.bytes(READ, send.bytes.start, send.bytes.len()));
                exchange
                    .receives
                    .iter()
                    .for_each(|got| all.bytes(WRITE, got.bytes.start, got.bytes.len()));
            }
        }
        all.0
    }
}
