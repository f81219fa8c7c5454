//! The operations of a plan. Each kernel has a file of the same name in `cuda/`.

use std::ops::Range;

use crate::DType;
use crate::kernel::{BatchShape, Form, ProductShape};

/// One of the buffers that a tensor has on a rank. The order is that of `cuda/elementwise.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Weight,
    Gradient,
    Master,
    Momentum,
    Variance,
}

impl Role {
    pub const COUNT: usize = 5;
    /// Those that the optimizer owns, and may offload.
    pub const STATE: [Self; 3] = [Self::Master, Self::Momentum, Self::Variance];

    /// Its place in [`Self::STATE`].
    pub fn state_index(self) -> Option<usize> {
        (self as usize).checked_sub(Self::Master as usize)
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

/// The same run of elements in each of a tensor's buffers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub tensor: usize,
    pub elements: Range<usize>,
    /// For each of [`Role::STATE`] that is offloaded, its type and its byte of the staging arena.
    pub staged: [Option<(DType, usize)>; 3],
}

impl Span {
    pub fn new(tensor: usize, elements: Range<usize>) -> Self {
        Self { tensor, elements, staged: [None; 3] }
    }

    /// Where a kernel finds these elements of one of the buffers.
    pub fn place(&self, role: Role) -> Place {
        match role.state_index().and_then(|index| self.staged[index]) {
            Some((dtype, byte)) => {
                Place::consecutive(Slot::Workspace(Arena::Staging, dtype), byte / dtype.bytes())
            }
            None => Place::consecutive(Slot::Tensor(self.tensor, role), self.elements.start),
        }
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

    /// The runs of the slot that the first `count` elements are.
    pub fn runs(self, count: usize) -> impl Iterator<Item = Range<usize>> {
        let width = if self.columns == self.stride { count.max(1) } else { self.columns };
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

#[derive(Clone, Debug)]
pub(crate) enum Work {
    Momentum(Vec<Momentum>),
    SumSquares(Vec<SumSquares>),
    Norms(Norms),
    /// Move i takes the i-th pair of factors, from this byte of the scratch on.
    Normalise {
        moves: Vec<Move>,
        factors: usize,
        /// The same sources, if they are a batch of bf16 that the products after this overwrite only
        /// element for element, if at all. A kernel may then normalise as it loads.
        sources: Option<Matrices>,
    },
    Product(Box<Product>),
    Copy(Vec<Move>),
    Update(Vec<Update>),
    AdamW(Vec<Span>),
    QkClip(Vec<QkClip>),
    Reduce(Reduce),
    Exchange(Exchange),
    /// From the pinned pool to the staging arena.
    Fetch(Vec<Transfer>),
    /// And back.
    WriteBack(Vec<Transfer>),
}

impl Work {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Momentum(_) => "momentum",
            Self::SumSquares(_) => "sum_squares",
            Self::Norms(_) => "norms",
            Self::Normalise { .. } => "normalise",
            Self::Product(_) => "product",
            Self::Copy(_) => "copy",
            Self::Update(_) => "update",
            Self::AdamW(_) => "adamw",
            Self::QkClip(_) => "qk_clip",
            Self::Reduce(_) => "reduce",
            Self::Exchange(_) => "exchange",
            Self::Fetch(_) => "fetch",
            Self::WriteBack(_) => "write_back",
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        match self {
            Self::Momentum(items) => items.is_empty(),
            Self::SumSquares(items) => items.is_empty(),
            Self::Normalise { moves, .. } | Self::Copy(moves) => moves.is_empty(),
            Self::Update(items) => items.is_empty(),
            Self::AdamW(spans) => spans.is_empty(),
            Self::QkClip(items) => items.is_empty(),
            Self::Reduce(reduce) => reduce.count == 0,
            Self::Fetch(transfers) | Self::WriteBack(transfers) => transfers.is_empty(),
            Self::Norms(_) | Self::Product(_) | Self::Exchange(_) => false,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Momentum {
    pub span: Span,
    /// Where d goes, unless another replica supplies it.
    pub direction: Option<Place>,
    /// The byte of the scratch where the block sums go, if the span is a whole matrix.
    pub sums: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct SumSquares {
    pub source: Place,
    pub count: usize,
    pub sums: usize,
}

/// From `blocks` f64 sums to two f32 factors, for each matrix. Both are bytes of the scratch.
#[derive(Clone, Debug)]
pub(crate) struct Norms {
    pub matrices: usize,
    pub blocks: usize,
    pub sums: usize,
    pub factors: usize,
    pub eps: f64,
}

/// Bytes of one block sum, and of one pair of factors.
pub(crate) const SCALAR_BYTES: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct Move {
    pub source: Place,
    pub target: Place,
    pub count: usize,
}

/// D = round(alpha·(A·B) + beta·C) for each matrix of a batch.
///
/// Consecutive products are one batch's iteration. A backend may run them as one kernel, and then
/// need not put in memory what only they read. No two matrices of a batch share any bytes.
#[derive(Clone, Debug)]
pub(crate) struct Product {
    /// The Newton-Schulz step, from 0, and the formula.
    #[cfg_attr(
        not(feature = "cli"),
        allow(dead_code, reason = "only the workbench names a product")
    )]
    pub label: (usize, &'static str),
    pub form: Form,
    pub operand: DType,
    pub batch: usize,
    pub alpha: f32,
    pub a: Matrices,
    pub b: Matrices,
    /// beta and C.
    pub c: Option<(f32, Matrices)>,
    pub d: Matrices,
    /// A shift s, and where round(D + s·I) goes as well.
    pub shifted: Option<(f32, Matrices)>,
}

impl Product {
    /// Of an iteration's first product, the matrices that are iterated.
    pub fn batch_shape(&self) -> BatchShape {
        BatchShape { batch: self.batch, rows: self.a.rows, columns: self.a.columns }
    }

    pub fn shape(&self) -> ProductShape {
        let depth = if self.form.transposed()[0] { self.a.rows } else { self.a.columns };
        let Matrices { rows, columns, .. } = self.d;
        ProductShape {
            batch: self.batch,
            rows,
            columns,
            depth,
            symmetric: self.form.is_symmetric(),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Update {
    pub span: Span,
    pub source: Place,
    pub scale: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct QkClip {
    pub span: Span,
    /// An index into the run's clip factors.
    pub factor: usize,
}

/// Adds runs of `count` elements in f32, first to last, and divides the sum.
#[derive(Clone, Debug)]
pub(crate) struct Reduce {
    /// The first run. Each of the others is `stride` elements after the one before.
    pub source: Place,
    pub stride: usize,
    pub terms: usize,
    pub divisor: f32,
    pub target: Place,
    pub count: usize,
}

/// Bytes of the pinned pool, and the byte of the staging arena where they are while on the device.
#[derive(Clone, Debug)]
pub(crate) struct Transfer {
    pub pinned: Range<usize>,
    pub staging: usize,
}

/// An uneven all-to-all within the exchange arena.
#[derive(Clone, Debug, Default)]
pub(crate) struct Exchange {
    pub sends: Vec<Message>,
    pub receives: Vec<Message>,
}

/// The bytes that go to, or come from, one other rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// The other rank.
    pub peer: usize,
    /// Where the bytes are in the exchange's memory. Never empty.
    pub bytes: Range<usize>,
}
