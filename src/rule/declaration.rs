//! What a rule or a stage declares.

use std::ops::Range;

use crate::model::Piece;
use crate::op::{FactorTable, Lines, Place, Rates, Role, SUM_BYTES, Span, StepScalars, Work};
use crate::{DType, Options, Route, Sharding};

/// The kernels that work on these shards.
pub(crate) type Phase<T> = fn(Vec<T>) -> Vec<Work>;

#[derive(Debug)]
pub(crate) struct Rule {
    /// The buffers that each of its tensors has, beside any [`MASTER`]. They start as zeros.
    pub state: &'static [StateBuffer],
    /// Those of its numbers that a device can work out, if the host does not know the rate or the step.
    pub rates: fn(&Options) -> Rates,
    /// From a group's options and the step's number, which is 1 on a tensor's first step.
    pub scalars: fn(&Options, u64) -> StepScalars,
    /// From gradients to directions. For a tensor with no matrices, this is the whole step.
    pub before_iteration: Phase<Direction>,
    /// From orthogonalised directions to new weights.
    pub after_iteration: Phase<Orthogonalized>,
}

/// Work on U that needs whole matrices. Their owner does it, between the iteration and the update.
#[derive(Debug)]
pub(crate) struct Stage {
    /// At most one buffer, with a value for each line of a matrix.
    pub state: Option<StateBuffer>,
    /// What its kernels find in [`StepOptions::stage`](crate::op::StepOptions), if they need any.
    pub scalars: Option<fn(&Options) -> [f32; 2]>,
    /// Whether it looks at W, and gives the update a [`FactorTable`].
    pub sees_weights: bool,
    pub kernels: Phase<WholePiece>,
}

impl Stage {
    /// The scratch that it may use, for each line along a piece's longer side.
    pub const LINE_BYTES: usize = 3 * SUM_BYTES;
}

impl PartialEq for Stage {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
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
///
/// One with a value for each line has the axes of a stack, and then one for all the lines of a stored
/// matrix. It is sharded along the former, whole along the last, and never offloaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Extent {
    /// Each element. The buffer is sharded as the weight is, and can be offloaded.
    Element,
    /// Each row of each matrix.
    Row,
    /// Each row, or each column if there are more of those.
    LongSide,
}

impl Extent {
    /// The lines that it has a value for. A transposed piece stores its rows as columns.
    pub fn lines(self, piece: &Piece) -> Lines {
        let [rows, columns] = piece.size();
        let are_rows = (self == Self::Row || rows >= columns) != piece.transposed;
        Lines { rows: piece.rows, columns: piece.columns, are_rows }
    }
}

/// The whole shape of a tensor's state buffer, and how that is spread over the ranks.
pub(crate) fn state_layout(
    extent: Extent,
    shape: &[usize],
    route: &Route,
    sharding: &Sharding,
) -> (Vec<usize>, Sharding) {
    if extent == Extent::Element {
        return (shape.into(), sharding.clone());
    }
    let (stack, pieces) = route.stack_and_pieces(shape);
    let lines = pieces.iter().map(|piece| extent.lines(piece).count()).sum();
    ([stack, &[lines]].concat(), sharding.of_leading(stack.len()))
}

/// The f32 copy of a bf16 weight, which a tensor of any rule may have.
pub(crate) static MASTER: StateBuffer =
    StateBuffer::per_element("master", Role::Master, |_| DType::F32);

/// Elements that a rank holds, and where their direction d must go.
pub(crate) struct Direction {
    pub span: Span,
    /// `None` if nothing is iterated, or another replica supplies d.
    pub target: Option<Place>,
    /// The byte of the scratch for the block sums of d², if they are wanted.
    pub sums: Option<usize>,
}

/// Elements that a rank holds, and where their values of U are.
pub(crate) struct Orthogonalized {
    pub span: Span,
    pub source: Place,
    /// The size of the update, from the shape of its matrix.
    pub scale: f64,
    /// From a stage that sees the weights.
    pub factors: Option<FactorTable>,
}

/// One matrix, or one piece of a split one, at its owner.
#[derive(Clone)]
pub(crate) struct WholePiece {
    pub tensor: usize,
    pub piece: Piece,
    pub u: Place,
    /// The piece's values of the stage's state buffer, if that has one.
    pub state: Option<Place>,
    /// If the stage sees them: its weights, and its bytes of the factor table, in the scratch.
    pub weights: Option<(Place, Range<usize>)>,
    /// The first of its bytes of the scratch.
    pub scratch: usize,
}
