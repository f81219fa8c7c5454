//! What the caller hands over: named weights, in groups that share options.

use crate::{Options, Route, Routing, Sharding, Tensor};

/// A named weight. The optimizer keeps the view and updates it in place.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub(super) name: String,
    pub(super) weight: Tensor,
    pub(super) shape: Vec<usize>,
    pub(super) sharding: Option<Sharding>,
    pub(super) route: Option<Route>,
}

impl Parameter {
    /// A whole f32 or bf16 weight. If there are several ranks, each has a copy.
    pub fn new(name: impl Into<String>, weight: &Tensor) -> Self {
        Self {
            name: name.into(),
            weight: weight.clone(),
            shape: weight.shape().into(),
            sharding: None,
            route: None,
        }
    }

    /// Says that the weight is this rank's block of a tensor of this shape.
    pub fn sharded(self, shape: &[usize], sharding: Sharding) -> Self {
        Self { shape: shape.into(), sharding: Some(sharding), ..self }
    }

    /// Gives the route, whatever the name.
    pub fn route(self, route: Route) -> Self {
        Self { route: Some(route), ..self }
    }
}

/// Parameters that share options.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Group {
    /// Their options.
    pub options: Options,
    /// The rules for those that have no route of their own.
    pub routing: Routing,
    /// The parameters. A step takes gradients in this order, group after group.
    pub parameters: Vec<Parameter>,
}

impl Group {
    /// A group with the built-in routing.
    pub fn new(options: Options, parameters: Vec<Parameter>) -> Self {
        Self { options, routing: Routing::default(), parameters }
    }
}

/// One tensor's state on this rank. Each view is shaped like the weight, and shares the optimizer's
/// memory: the next step changes it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct State {
    /// Muon's momentum, or AdamW's first moment.
    pub momentum: Tensor,
    /// AdamW's second moment.
    pub variance: Option<Tensor>,
    /// The f32 copy of a bf16 weight.
    pub master: Option<Tensor>,
    /// The steps that the tensor has taken.
    pub steps: u64,
}
