//! What the planner is given.

use crate::model::HeadRows;
use crate::rule::{self, Extent, MASTER, Rule, Stage, StateBuffer};
use crate::{DType, Iteration, Options, Route, Scale, Settings, Sharding};

/// What the planner knows of a tensor.
#[derive(Clone, Debug)]
pub(crate) struct TensorSpec {
    pub name: String,
    /// Of the whole tensor.
    pub shape: Vec<usize>,
    pub route: Route,
    pub weight_type: DType,
    pub rule: &'static Rule,
    pub stages: Vec<&'static Stage>,
    /// Whether its gradient counts in the global norm.
    pub is_clipped: bool,
    pub sharding: Sharding,
    pub scale: Scale,
    pub iteration: Iteration,
    /// Any master copy, the rule's buffers and then the stages', each with its type.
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
        let (rule, stages) = rule::of(&route, options);
        let staged = stages.iter().flat_map(|stage| &stage.state);
        let buffers = master.into_iter().chain(rule.state).chain(staged);
        let state = buffers.map(|buffer| (buffer, (buffer.dtype)(options))).collect();
        Self {
            name: name.into(),
            shape: shape.into(),
            route,
            weight_type,
            rule,
            stages,
            is_clipped: options.max_grad_norm.is_some(),
            sharding,
            scale: options.scale,
            iteration: options.iteration.clone(),
            state,
        }
    }

    /// The same tensor under other options.
    pub fn with_options(&self, options: &Options) -> Self {
        let Self { name, shape, weight_type, route, sharding, .. } = self;
        Self::new(name, shape, *weight_type, route.clone(), sharding.clone(), options)
    }

    /// Whether a plan for one of these options will do for the other.
    pub fn plan_alike(a: &Options, b: &Options) -> bool {
        let planned =
            |it: &Options| (it.scale, it.max_grad_norm.is_some(), rule::of(&Route::Matrix, it).1);
        a.iteration == b.iteration && planned(a) == planned(b)
    }

    /// Its buffer with a value for each line of a matrix, if it has one.
    pub fn line_state(&self) -> Option<&'static StateBuffer> {
        self.stages.iter().find_map(|stage| stage.state.as_ref())
    }

    pub fn sees_weights(&self) -> bool {
        self.stages.iter().any(|stage| stage.sees_weights)
    }

    pub fn state_layout(&self, extent: Extent) -> (Vec<usize>, Sharding) {
        rule::state_layout(extent, &self.shape, &self.route, &self.sharding)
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
