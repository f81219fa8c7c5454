//! Turns an elementwise operation into its kernel's list of items. Every member of an `Item` in
//! `cuda/` is one or more 64-bit words, written here in the same order.

use super::table::slot_index;
use crate::kernel::{BLOCK, Elementwise};
use crate::plan::{Move, Place, Role, Span, Work};

const NOWHERE: u64 = u64::MAX;

pub(super) struct Items {
    pub kernel: Elementwise,
    pub words: Vec<u64>,
    pub count: usize,
    pub blocks: usize,
}

impl Items {
    pub fn guard(spans: &[Span]) -> Self {
        Self::of_spans(Elementwise::Guard, spans)
    }

    /// `None` for work that has no list.
    pub fn of(work: &Work) -> Option<Self> {
        Some(match work {
            Work::Momentum(items) => Self::new(Elementwise::Momentum, items, |list, item| {
                list.span(&item.span);
                match item.direction {
                    Some(direction) => list.place(direction),
                    None => list.words.extend([NOWHERE, 0, 0]),
                }
                list.words.push(item.sums.map_or(NOWHERE, |sums| sums as u64));
            }),
            Work::SumSquares(items) => Self::new(Elementwise::SumSquares, items, |list, item| {
                list.extent(item.count);
                list.place(item.source);
                list.words.push(item.sums as u64);
            }),
            Work::Normalise { moves, .. } => Self::of_moves(Elementwise::Normalise, moves),
            Work::Copy(moves) => Self::of_moves(Elementwise::Copy, moves),
            Work::Update(items) => Self::new(Elementwise::Update, items, |list, item| {
                list.span(&item.span);
                list.place(item.source);
                list.words.push(item.scale.to_bits());
            }),
            Work::AdamW(spans) => Self::of_spans(Elementwise::AdamW, spans),
            Work::QkClip(items) => Self::new(Elementwise::QkClip, items, |list, item| {
                list.span(&item.span);
                list.words.push(item.factor as u64);
            }),
            Work::Reduce(reduce) => Self::new(Elementwise::Reduce, &[reduce], |list, item| {
                list.extent(item.count);
                list.place(item.source);
                list.place(item.target);
                list.words.extend([
                    item.stride as u64,
                    pair(item.terms, item.divisor.to_bits() as usize),
                ]);
            }),
            Work::Norms(_) | Work::Product(_) => return None,
            Work::Exchange(_) | Work::Fetch(_) | Work::WriteBack(_) => return None,
        })
    }

    fn new<T>(kernel: Elementwise, items: &[T], write: impl Fn(&mut Self, &T)) -> Self {
        let mut list = Self { kernel, words: Vec::new(), count: items.len(), blocks: 0 };
        items.iter().for_each(|item| write(&mut list, item));
        list
    }

    fn of_spans(kernel: Elementwise, spans: &[Span]) -> Self {
        Self::new(kernel, spans, Self::span)
    }

    fn of_moves(kernel: Elementwise, moves: &[Move]) -> Self {
        Self::new(kernel, moves, |list, item| {
            list.extent(item.count);
            list.place(item.source);
            list.place(item.target);
        })
    }

    fn extent(&mut self, count: usize) {
        self.words.push(pair(self.blocks, count));
        self.blocks += count.div_ceil(BLOCK);
    }

    /// With its extent.
    fn span(&mut self, span: &Span) {
        self.extent(span.elements.len());
        self.words.extend([span.elements.start as u64, span.tensor as u64]);
        for place in Role::STATE.map(|role| span.place(role)) {
            self.words.extend([place.start as u64, slot_index(place.slot)]);
        }
    }

    fn place(&mut self, place: Place) {
        self.words.extend([
            place.start as u64,
            slot_index(place.slot),
            pair(place.columns, place.stride),
        ]);
    }
}

/// Two 32-bit members.
fn pair(first: usize, second: usize) -> u64 {
    first as u64 | (second as u64) << 32
}
