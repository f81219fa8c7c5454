//! Where one rank's state lies. Each bank is one allocation, so that rounding it up costs little.

use super::{Role, TensorSpec, reserve};
use crate::{DType, Offload};

const PAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bank {
    /// On the device. The two are apart so that either can leave while the other stays.
    Moments,
    Masters,
    /// On the host.
    Pinned,
}

impl Bank {
    pub const ALL: [Self; 3] = [Self::Moments, Self::Masters, Self::Pinned];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Home {
    pub bank: Bank,
    pub dtype: DType,
    /// A byte of the bank.
    pub start: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct StateMap {
    /// For each tensor, in the order of [`Role::STATE`].
    pub homes: Vec<[Option<Home>; 3]>,
    bytes: [usize; 3],
}

impl StateMap {
    /// `len` gives the elements that the rank has of a tensor, padding included.
    pub fn new(tensors: &[TensorSpec], len: impl Fn(usize) -> usize, offload: Offload) -> Self {
        let mut bytes = [0; 3];
        let mut home = |tensor: usize, role, dtype: DType| {
            let bank = match (role, offload) {
                (Role::Master, Offload::None | Offload::State) => Bank::Masters,
                (_, Offload::None) => Bank::Moments,
                _ => Bank::Pinned,
            };
            let start = reserve(&mut bytes[bank as usize], len(tensor) * dtype.bytes());
            Home { bank, dtype, start }
        };
        let homes = tensors.iter().enumerate().map(|(tensor, spec)| {
            std::array::from_fn(|i| spec.state[i].map(|dtype| home(tensor, Role::STATE[i], dtype)))
        });
        let homes = homes.collect();
        bytes[Bank::Pinned as usize] = bytes[Bank::Pinned as usize].next_multiple_of(PAGE_BYTES);
        Self { homes, bytes }
    }

    pub fn bytes(&self, bank: Bank) -> usize {
        self.bytes[bank as usize]
    }

    /// Each of these roles that a tensor keeps on the host, by its place in [`Role::STATE`].
    pub fn offloaded(&self, tensor: usize, roles: &[Role]) -> impl Iterator<Item = (usize, Home)> {
        let indices = roles.iter().filter_map(|role| role.state_index());
        let homes = indices.filter_map(move |index| Some((index, self.homes[tensor][index]?)));
        homes.filter(|(_, home)| home.bank == Bank::Pinned)
    }
}
