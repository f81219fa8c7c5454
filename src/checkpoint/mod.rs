//! Checkpoints: a folder of safetensors files, whose entries are keyed by name and by coordinates in
//! the whole tensor, and a manifest. `docs/checkpoints.md` has the format.

pub(crate) mod folder;
mod key;
mod load;
pub(crate) mod manifest;
mod options;
mod ranks;
mod save;
pub(crate) mod tensor_file;

pub(crate) use load::{Reader, Wanted};
pub(crate) use ranks::Ranks;
pub(crate) use save::save;

use crate::options::named;
use crate::plan::TensorSpec;
use crate::{Options, State, Tensor};

/// The most elements that are on their way between a file and a tensor at once.
const PIECE: usize = 1 << 22;

named! {
    /// One of a tensor's buffers.
    "part", enum Part {
        /// The weight itself.
        Weight = "weight",
        /// Its f32 copy.
        Master = "master",
        /// Muon's momentum, or AdamW's first moment.
        Momentum = "momentum",
        /// AdamW's second moment.
        Variance = "variance",
    }
}

/// What one rank has of a tensor.
#[derive(Clone, Copy)]
pub(crate) struct Held<'a> {
    pub spec: &'a TensorSpec,
    pub options: &'a Options,
    pub weight: &'a Tensor,
    pub state: &'a State,
}

impl<'a> Held<'a> {
    fn parts(&self) -> impl Iterator<Item = (Part, &'a Tensor)> + use<'a> {
        let buffers = [Some(self.weight)].into_iter().chain(self.state.positions());
        Part::ALL.iter().zip(buffers).filter_map(|(&part, buffer)| Some((part, buffer?)))
    }
}
