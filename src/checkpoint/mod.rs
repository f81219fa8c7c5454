//! Checkpoints: a folder of safetensors files, whose entries are keyed by name and by coordinates in
//! the whole tensor, and a manifest. `docs/checkpoints.md` has the format.

pub(crate) mod disk;
pub(crate) mod folder;
mod key;
mod load;
pub(crate) mod manifest;
mod names;
mod ranks;
mod save;
pub(crate) mod tensor_file;

pub(crate) use load::{LoadScope, Reader};
pub(crate) use ranks::Ranks;
pub(crate) use save::save;

use crate::plan::TensorSpec;
use crate::rule::Extent;
use crate::{Options, Sharding, State, Tensor};

/// The most elements that are on their way between a file and a tensor at once.
const PIECE: usize = 1 << 22;
/// The name of a tensor's first part. The others are its state buffers.
const WEIGHT: &str = "weight";

/// What one rank has of a tensor.
#[derive(Clone, Copy)]
pub(crate) struct LocalTensor<'a> {
    pub spec: &'a TensorSpec,
    pub options: &'a Options,
    pub weight: &'a Tensor,
    pub state: &'a State,
}

/// The weight or a state buffer, with the shape of the whole and how that is spread over the ranks.
struct Part<'a> {
    name: &'static str,
    buffer: &'a Tensor,
    shape: Vec<usize>,
    sharding: Sharding,
}

impl<'a> LocalTensor<'a> {
    fn parts(&self) -> Vec<Part<'a>> {
        let state = self.state.all.iter().map(|(it, buffer)| (it.name, it.extent, buffer));
        let part = |(name, extent, buffer)| {
            let (shape, sharding) = self.spec.state_layout(extent);
            Part { name, buffer, shape, sharding }
        };
        [(WEIGHT, Extent::Element, self.weight)].into_iter().chain(state).map(part).collect()
    }
}
