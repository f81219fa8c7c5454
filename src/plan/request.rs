//! What the planner is given.

use crate::model::{HeadRows, Matrix, Piece};
use crate::rule::{self, Extent, MASTER, Rule, StateBuffer};
use crate::{DType, Iteration, Options, Route, Scale, Settings, Sharding};

/// What the planner knows of a tensor.
#[derive(Clone, Debug)]
pub(crate) struct TensorSpec {
    pub name: String,
    /// Of the whole tensor.
    pub shape: Vec<usize>,
    pub route: Route,
    pub rule: &'static Rule,
    pub sharding: Sharding,
    pub scale: Scale,
    pub iteration: Iteration,
    /// Any master copy and then the rule's buffers, each with its type.
    pub state: Vec<(&'static StateBuffer, DType)>,
}

impl TensorSpec {
    pub fn new(
        name: &str,
        shape: &[usize],
        weight_type: DType,
        route: Route,
        sharding: Sharding,
        options: &Options,
    ) -> Self {
        let master = (options.master_weights && weight_type != DType::F32).then_some(&MASTER);
        let rule = rule::of(&route);
        let buffers = master.into_iter().chain(rule.state);
        Self {
            name: name.into(),
            shape: shape.into(),
            route,
            rule,
            sharding,
            scale: options.scale,
            iteration: options.iteration.clone(),
            state: buffers.map(|buffer| (buffer, (buffer.dtype)(options))).collect(),
        }
    }

    /// The shape of a state buffer on a rank whose block of the weight has this one.
    pub fn state_shape(&self, extent: Extent, block: &[usize]) -> Vec<usize> {
        let sizes = |matrix: Matrix| match self.route.pieces(&matrix) {
            Some(pieces) => pieces.iter().map(Piece::size).collect(),
            None => vec![[matrix.rows, matrix.columns]],
        };
        let matrices = || self.route.matrices(&self.name, &self.shape).into_iter().flatten();
        match extent {
            Extent::Element => block.into(),
            Extent::Row => vec![matrices().flat_map(sizes).map(|[rows, _]| rows).sum()],
            Extent::Column => vec![matrices().flat_map(sizes).map(|[_, columns]| columns).sum()],
        }
    }
}

/// Everything that a step's plans depend on.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub tensors: &'a [TensorSpec],
    /// Which tensors have a gradient.
    pub present: &'a [bool],
    /// In order, the tensors whose weight or gradient is not [regular](crate::Tensor::is_regular) on
    /// this rank. That changes only the order of its own kernels.
    pub irregular: &'a [usize],
    /// Empty in a step without QK-clip.
    pub clip: &'a [HeadRows],
    pub settings: &'a Settings,
    pub world_size: usize,
}
