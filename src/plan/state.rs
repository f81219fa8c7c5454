//! Where one rank's state lies. Each bank is one allocation, so that rounding it up costs little.

use super::graph::reserve;
use super::request::TensorSpec;
use crate::op::{Role, StateCopy};
use crate::rule::{Extent, StateBuffer};
use crate::{DType, Offload};

const PAGE_BYTES: usize = 4096;

/// Those on the device are apart so that one can leave it while the others stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bank {
    Moments,
    Masters,
    /// State with a value for each row or column, which is never offloaded.
    Vectors,
    /// On the host.
    Pinned,
}

impl Bank {
    pub const ALL: [Self; 4] = [Self::Moments, Self::Masters, Self::Vectors, Self::Pinned];
}

/// Of one state buffer.
#[derive(Clone, Debug)]
pub(crate) struct Location {
    pub buffer: &'static StateBuffer,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bank: Bank,
    /// A byte of the bank.
    pub start: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct StateMap {
    /// For each tensor, in the order of [`TensorSpec::state`].
    pub locations: Vec<Vec<Location>>,
    /// In the order of [`Bank::ALL`].
    pub bytes: [usize; Bank::ALL.len()],
}

impl StateMap {
    /// `block` gives the shape of the rank's block of a tensor, padding included.
    pub fn new(
        specs: &[TensorSpec],
        rank: usize,
        block: impl Fn(usize) -> Vec<usize>,
        mode: Offload,
    ) -> Self {
        let (mut bytes, mut locations) = ([0; Bank::ALL.len()], Vec::new());
        for (tensor, spec) in specs.iter().enumerate() {
            let locate = |&(buffer, dtype): &(&'static StateBuffer, DType)| {
                let bank = match (buffer.role, mode) {
                    _ if buffer.extent != Extent::Element => Bank::Vectors,
                    (Role::Master, Offload::None | Offload::State) => Bank::Masters,
                    (_, Offload::None) => Bank::Moments,
                    _ => Bank::Pinned,
                };
                let shape = if bank == Bank::Vectors {
                    let (whole, sharding) = spec.state_layout(buffer.extent);
                    sharding.block(&whole, rank).map_or(whole, |block| block.shape())
                } else {
                    block(tensor)
                };
                let len: usize = shape.iter().product();
                let start = reserve(&mut bytes[bank as usize], len * dtype.bytes());
                Location { buffer, dtype, shape, bank, start }
            };
            locations.push(spec.state.iter().map(locate).collect());
        }
        bytes[Bank::Pinned as usize] = bytes[Bank::Pinned as usize].next_multiple_of(PAGE_BYTES);
        Self { locations, bytes }
    }

    /// The buffers that a tensor keeps on the host.
    pub fn offloaded(&self, tensor: usize) -> impl Iterator<Item = &Location> + Clone {
        self.locations[tensor].iter().filter(|location| location.bank == Bank::Pinned)
    }

    /// What moving those buffers takes, in the same order.
    pub fn copies(&self, tensor: usize) -> impl Iterator<Item = StateCopy> {
        self.offloaded(tensor).map(move |Location { buffer, dtype, shape, start, .. }| {
            let len = shape.iter().product::<usize>();
            StateCopy {
                tensor,
                role: buffer.role,
                len,
                pinned: *start..start + len * dtype.bytes(),
            }
        })
    }

    /// Whether these tensors, in rising order, have all the offloaded state. There must be some.
    pub fn is_all_in(&self, tensors: &[usize]) -> bool {
        let has_none = |tensor| self.copies(tensor).all(|copy| copy.len == 0);
        let is_covered = |tensor| tensors.binary_search(&tensor).is_ok() || has_none(tensor);
        !tensors.is_empty() && (0..self.locations.len()).all(is_covered)
    }
}
