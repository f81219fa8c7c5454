//! What operations read and write, for the checker.

use std::ops::Range;

use super::place::{Arena, Place, Role, Slot, Span};

/// An arena or the pinned pool, in bytes, or one of a tensor's buffers, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Buffer {
    Workspace(Arena),
    Pinned,
    Tensor(usize, Role),
}

#[derive(Clone, Debug)]
pub(crate) struct Access {
    pub buffer: Buffer,
    pub range: Range<usize>,
    pub writes: bool,
}

pub(super) const READ: bool = false;
/// A buffer that is changed in place is listed as written only.
pub(super) const WRITE: bool = true;

#[derive(Default)]
pub(crate) struct Accesses(pub Vec<Access>);

impl Accesses {
    pub fn bytes(&mut self, writes: bool, arena: Arena, start: usize, len: usize) {
        self.0.push(Access { buffer: Buffer::Workspace(arena), range: start..start + len, writes });
    }

    pub fn place(&mut self, writes: bool, place: Place, count: usize) {
        for run in place.runs(count) {
            match place.slot {
                Slot::Workspace(arena, dtype) => {
                    self.bytes(writes, arena, run.start * dtype.bytes(), run.len() * dtype.bytes())
                }
                Slot::Tensor(tensor, role) => {
                    self.0.push(Access { buffer: Buffer::Tensor(tensor, role), range: run, writes })
                }
            }
        }
    }

    pub fn span(&mut self, writes: bool, span: &Span, role: Role) {
        self.place(writes, span.place(role), span.elements.len());
    }

    /// A master copy that the tensor does not have is listed too, which does no harm.
    pub fn weights(&mut self, span: &Span) {
        self.span(WRITE, span, Role::Weight);
        self.span(WRITE, span, Role::Master);
    }
}
