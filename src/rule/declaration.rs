//! What a rule declares.

use crate::op::{Place, Role, Span, StepScalars, Work};
use crate::{DType, Options};

/// The kernels that work on these shards.
pub(crate) type Phase<T> = fn(Vec<T>) -> Vec<Work>;

#[derive(Debug)]
pub(crate) struct Rule {
    /// The buffers that each of its tensors has, beside any [`MASTER`]. They start as zeros.
    pub state: &'static [StateBuffer],
    /// From a group's options and the step's number, which is 1 on a tensor's first step.
    pub scalars: fn(&Options, u64) -> StepScalars,
    /// From gradients to directions. For a tensor with no matrices, this is the whole step.
    pub before_iteration: Phase<Direction>,
    /// From orthogonalised directions to new weights.
    pub after_iteration: Phase<Orthogonalized>,
}

#[derive(Debug)]
pub(crate) struct StateBuffer {
    /// In checkpoints, and in [`State::buffers`](crate::State::buffers).
    pub name: &'static str,
    /// How the rule's operations refer to it.
    pub role: Role,
    pub dtype: fn(&Options) -> DType,
    pub extent: Extent,
}

impl StateBuffer {
    pub const fn per_element(name: &'static str, role: Role, dtype: fn(&Options) -> DType) -> Self {
        Self { name, role, dtype, extent: Extent::Element }
    }
}

/// What a state buffer has one value for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(test), expect(dead_code, reason = "Muon and AdamW keep a value for each element"))]
pub(crate) enum Extent {
    /// Each element. The buffer is sharded as the weight is, and can be offloaded.
    Element,
    /// Each row of each matrix in turn. That is little, so every rank keeps it whole on its device.
    Row,
    /// Each column, in the same way.
    Column,
}

/// The f32 copy of a bf16 weight, which a tensor of any rule may have.
pub(crate) static MASTER: StateBuffer =
    StateBuffer::per_element("master", Role::Master, |_| DType::F32);

/// Elements that a rank holds, and where their direction d must go.
pub(crate) struct Direction {
    pub span: Span,
    /// `None` if nothing is iterated, or another replica supplies d.
    pub target: Option<Place>,
    /// The byte of the scratch for the block sums of d², if the span is a whole matrix.
    pub sums: Option<usize>,
}

/// Elements that a rank holds, and where their values of U are.
pub(crate) struct Orthogonalized {
    pub span: Span,
    pub source: Place,
    /// The size of the update, from the shape of its matrix.
    pub scale: f64,
}
