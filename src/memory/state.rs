//! A tensor's state, as callers see it.

use crate::rule::StateBuffer;
use crate::{Error, Result, Tensor};

/// One tensor's state on this rank. Each view shares the optimizer's memory, which for offloaded state
/// is pinned: the next step changes it. Switching offload leaves earlier views behind, and their
/// memory is not given back until they are dropped.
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
    pub(crate) all: Vec<(&'static StateBuffer, Tensor)>,
}

impl State {
    pub(crate) fn new(all: Vec<(&'static StateBuffer, Tensor)>, steps: u64) -> Result<Self> {
        let named = |name| all.iter().find(|it| it.0.name == name).map(|it| it.1.clone());
        let momentum =
            named("momentum").ok_or_else(|| Error::Plan("a rule has no momentum".into()))?;
        Ok(Self { momentum, variance: named("variance"), master: named("master"), steps, all })
    }

    /// The buffers that the tensor has, each under its name in a checkpoint.
    ///
    /// Most are shaped like the weight. One with a value for each line has the axes of a stack, which
    /// are sharded as the weight's are, and then one that is whole, for all the lines of a stored matrix.
    pub fn buffers(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        self.all.iter().map(|(buffer, tensor)| (buffer.name, tensor))
    }
}
