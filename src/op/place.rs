//! Where an operation's elements are. A plan names slots, and each run binds them to addresses.

use std::ops::Range;

use crate::DType;

/// One of the buffers that a tensor has on a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Weight,
    Gradient,
    /// The f32 copy of a bf16 weight.
    Master,
    /// One of the buffers that the tensor's rule declares. Only the rule knows which is which.
    State(u8),
}

impl Role {
    /// The slots that each tensor has, as `ROLES` in `cuda/bindings.cuh`.
    pub const COUNT: usize = 5;

    pub fn index(self) -> usize {
        match self {
            Self::Weight => 0,
            Self::Gradient => 1,
            Self::Master => 2,
            Self::State(index) => 3 + usize::from(index),
        }
    }
}

/// The parts of the workspace. Each is one allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Arena {
    Scratch,
    /// What exchanges read and write. It comes from the transport, in one size on all ranks.
    Exchange,
    /// What offloaded state passes through.
    Staging,
}

impl Arena {
    pub const COUNT: usize = 3;
}

/// A buffer, which each run binds to an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    /// An arena, seen as elements of this type.
    Workspace(Arena, DType),
    Tensor(usize, Role),
}

impl Slot {
    /// Each arena as each type. They come before the tensors' slots.
    pub const WORKSPACE_COUNT: usize = Arena::COUNT * DType::ALL.len();

    /// Its position in the table of bindings.
    pub fn index(self) -> usize {
        match self {
            Self::Workspace(arena, dtype) => arena as usize * DType::ALL.len() + dtype as usize,
            Self::Tensor(index, role) => Self::WORKSPACE_COUNT + index * Role::COUNT + role.index(),
        }
    }
}

/// The same run of elements in each of a tensor's buffers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub tensor: usize,
    pub elements: Range<usize>,
    /// The buffers that are offloaded, each with where these elements are in the staging arena.
    pub staged: Vec<(Role, Place)>,
}

impl Span {
    pub fn new(tensor: usize, elements: Range<usize>) -> Self {
        Self { tensor, elements, staged: Vec::new() }
    }

    /// Where a kernel finds these elements of one of the buffers.
    pub fn place(&self, role: Role) -> Place {
        let own = Place::consecutive(Slot::Tensor(self.tensor, role), self.elements.start);
        self.staged.iter().find(|staged| staged.0 == role).map_or(own, |staged| staged.1)
    }
}

/// Kernels index an item with 32 bits, so a long run is several spans.
pub(crate) fn spans(tensor: usize, elements: Range<usize>) -> impl Iterator<Item = Span> {
    const MAX_SPAN: usize = 1 << 30;
    let end = elements.end;
    elements.step_by(MAX_SPAN).map(move |start| Span::new(tensor, start..end.min(start + MAX_SPAN)))
}

/// Elements of a slot from `start` on, as rows of `columns` that are `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub slot: Slot,
    pub start: usize,
    pub columns: usize,
    pub stride: usize,
}

impl Place {
    pub fn consecutive(slot: Slot, start: usize) -> Self {
        Self { slot, start, columns: 1, stride: 1 }
    }

    /// From a byte of the scratch on.
    pub fn in_scratch(dtype: DType, byte: usize) -> Self {
        Self::consecutive(Slot::Workspace(Arena::Scratch, dtype), byte / dtype.bytes())
    }

    /// The same from a later element on. If that is inside a row, only the rest of the row is valid.
    pub fn skip(self, count: usize) -> Self {
        let start = self.start + count / self.columns * self.stride + count % self.columns;
        Self { start, ..self }
    }

    /// The length of a row, if there are gaps between rows.
    pub fn row_len(self) -> Option<usize> {
        (self.columns != self.stride).then_some(self.columns)
    }

    /// The runs of the slot that the first `count` elements are.
    pub fn runs(self, count: usize) -> impl Iterator<Item = Range<usize>> {
        let width = self.row_len().unwrap_or(count.max(1));
        (0..count.div_ceil(width)).map(move |row| {
            let start = self.start + row * self.stride;
            start..start + width.min(count - row * width)
        })
    }
}

/// A batch of equal matrices in a slot. The strides and the start are multiples of 8 elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Matrices {
    pub slot: Slot,
    pub start: usize,
    pub rows: usize,
    pub columns: usize,
    pub stride: usize,
    pub batch_stride: usize,
}

impl Matrices {
    /// With no gaps between them.
    pub fn packed(slot: Slot, start: usize, rows: usize, columns: usize, stride: usize) -> Self {
        Self { slot, start, rows, columns, stride, batch_stride: rows * stride }
    }

    pub fn matrix(&self, index: usize) -> Place {
        let Self { slot, start, columns, stride, .. } = *self;
        Place { slot, start: start + index * self.batch_stride, columns, stride }
    }
}
