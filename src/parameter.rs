//! What the caller hands over: a named weight, and how it is spread over the ranks.

use crate::{Block, DType, Device, Error, Result, Route, Sharding, Tensor};

/// A named weight. Whatever is given it keeps the view, and an optimizer updates it in place.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub(crate) name: String,
    pub(crate) weight: Tensor,
    pub(crate) shape: Vec<usize>,
    sharding: Option<Sharding>,
    pub(crate) route: Option<Route>,
}

impl Parameter {
    /// A whole f32 or bf16 weight. If there are several ranks, each has a copy.
    pub fn new(name: impl Into<String>, weight: &Tensor) -> Self {
        let shape = weight.shape().into();
        Self { name: name.into(), weight: weight.clone(), shape, sharding: None, route: None }
    }

    /// Says that the weight is this rank's block of a tensor of this shape.
    pub fn sharded(self, shape: &[usize], sharding: Sharding) -> Self {
        Self { shape: shape.into(), sharding: Some(sharding), ..self }
    }

    /// Gives the route, whatever the name.
    pub fn route(self, route: Route) -> Self {
        Self { route: Some(route), ..self }
    }

    /// Checks the weight against its sharding. Returns that, and this rank's block.
    pub(crate) fn place(
        &self,
        device: &Device,
        rank: usize,
        ranks: usize,
    ) -> Result<(Sharding, Block)> {
        let Self { name, weight, shape, .. } = self;
        let refuse = |reason: String| Err(Error::tensor(name, reason));
        if weight.dtype() == DType::F16 {
            return refuse("weights must be f32 or bf16, not f16".into());
        }
        if !device.reaches(weight.memory()) {
            return refuse(format!("it is {weight:?}, but must be on {device}"));
        }
        if weight.overlaps_itself() {
            let reason = format!("the elements of {weight:?} overlap, so they cannot be updated");
            return refuse(reason);
        }
        let sharding = self.sharding.clone().map_or_else(|| Sharding::replicated(ranks), Ok)?;
        if sharding.world_size() != ranks {
            let size = sharding.world_size();
            return refuse(format!("its mesh has {size} ranks, but there are {ranks}"));
        }
        crate::model::checked_len(name, shape)?;
        let block = sharding.block(shape, rank).map_err(|error| Error::tensor(name, error))?;
        if !block.is_held_by(weight.shape()) {
            let (own, given) = (block.shape(), weight.shape());
            let reason =
                format!("rank {rank}'s block of {shape:?} has shape {own:?}, not {given:?}");
            return refuse(reason);
        }
        Ok((sharding, block))
    }

    /// What ranks must agree on, in words.
    pub(crate) fn describe(&self, sharding: &Sharding) -> String {
        format!("tensor {} ({} {:?}, {sharding})", self.name, self.weight.dtype(), self.shape)
    }
}
