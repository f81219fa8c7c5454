//! The structs of `cuda/bindings.cuh`, by which a kernel finds its elements.

use super::{Place, Role, Span, cuda_struct};
use crate::model::MAX_AXES;

/// Elements in one block of an elementwise kernel, and so in one block of a sum of squares.
pub(crate) const BLOCK: usize = 4096;
/// Threads in such a block, and so lanes in a sum.
pub(super) const LANES: usize = 256;
/// Stands for a start or an offset that is absent.
pub(super) const NOWHERE: u64 = u64::MAX;

cuda_struct! {
    /// What a slot is bound to.
    pub(crate) struct View {
        address: u64,
        dtype: u32,
        /// 0 if contiguous, else one more than an index into the strides.
        strides: u32,
    }
}

cuda_struct! {
    /// Innermost axis first.
    pub(crate) struct Strides {
        sizes: [u64; MAX_AXES],
        steps: [u64; MAX_AXES],
    }
}

cuda_struct! {
    /// The four parts of the table of bindings.
    pub(crate) struct BindingPointers {
        views: u64,
        scalars: u64,
        clip_factors: u64,
        strides: u64,
    }
}

cuda_struct! {
    /// The first parameter of every kernel that takes a list of items.
    pub(super) struct ItemList {
        bindings: BindingPointers,
        items: u64,
        item_count: u64,
    }
}

cuda_struct! {
    /// The first field of every item.
    pub(crate) struct BlockRange {
        first_block: u32,
        count: u32,
    }
}

cuda_struct! {
    pub(crate) struct PlaceRef {
        start: u64,
        slot: u64,
        columns: u32,
        stride: u32,
    }
}

impl PlaceRef {
    pub const NOWHERE: Self = Self { start: NOWHERE, slot: 0, columns: 0, stride: 0 };
}

impl From<Place> for PlaceRef {
    fn from(Place { slot, start, columns, stride }: Place) -> Self {
        let (start, slot) = (start as u64, slot.index() as u64);
        Self { start, slot, columns: columns as u32, stride: stride as u32 }
    }
}

cuda_struct! {
    pub(crate) struct StateRef {
        start: u64,
        slot: u64,
    }
}

cuda_struct! {
    pub(crate) struct SpanRef {
        start: u64,
        tensor: u64,
        master: StateRef,
        state: [StateRef; 2],
    }
}

cuda_struct! {
    /// The item of a kernel that needs nothing but a span.
    pub(crate) struct SpanItem {
        extent: BlockRange,
        span: SpanRef,
    }
}

impl SpanRef {
    /// `state` lists the rule's buffers that the kernel works on, in the kernel's own order.
    pub fn new(span: &Span, state: &[Role]) -> Self {
        let reference = |role: Option<&Role>| {
            let place = PlaceRef::from(span.place(*role.unwrap_or(&Role::Master)));
            StateRef { start: place.start, slot: place.slot }
        };
        let (start, tensor) = (span.elements.start as u64, span.tensor as u64);
        let state = std::array::from_fn(|index| reference(state.get(index)));
        Self { start, tensor, master: reference(None), state }
    }
}
