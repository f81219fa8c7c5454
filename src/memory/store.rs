//! Holds state in its banks, and moves it between the device and the host.

use crate::plan::{Bank, StateMap, TensorSpec};
use crate::{Device, Error, Memory, Offload, Result, Tensor};

/// One tensor's state on this rank. Each view is shaped like the weight, and shares the optimizer's
/// memory, which for offloaded state is pinned: the next step changes it. Switching offload leaves
/// earlier views behind, and their memory is not given back until they are dropped.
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

impl State {
    /// The buffers that the tensor has, each under its name in a checkpoint.
    pub fn buffers(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        let named = ["master", "momentum", "variance"].into_iter().zip(self.positions());
        named.filter_map(|(name, buffer)| Some((name, buffer?)))
    }

    /// In the order of `Role::STATE`.
    pub(crate) fn positions(&self) -> [Option<&Tensor>; 3] {
        [self.master.as_ref(), Some(&self.momentum), self.variance.as_ref()]
    }
}

pub(crate) struct Store {
    pub states: Vec<State>,
    /// In the order of [`Bank`].
    banks: [Memory; 3],
}

impl Store {
    /// Zeros, each shaped like its weight.
    pub fn new(
        device: &Device,
        specs: &[TensorSpec],
        weights: &[Tensor],
        offload: Offload,
    ) -> Result<Self> {
        Self::arrange(device, specs, weights, offload, None)
    }

    /// The same state under another mode. This store is left as it is, and shares the banks that stay.
    pub fn moved(
        &self,
        device: &Device,
        specs: &[TensorSpec],
        weights: &[Tensor],
        offload: Offload,
    ) -> Result<Self> {
        let mut moved = Self::arrange(device, specs, weights, offload, Some(self))?;
        for (old, new) in self.states.iter().zip(&mut moved.states) {
            new.steps = old.steps;
            for (old, new) in
                old.positions().into_iter().flatten().zip(new.positions().into_iter().flatten())
            {
                if !old.is_same_view(new) {
                    device.copy(
                        new.memory(),
                        new.byte_range().start,
                        old.memory(),
                        old.byte_range(),
                    )?;
                }
            }
        }
        device.synchronize().map(|()| moved)
    }

    fn arrange(
        device: &Device,
        specs: &[TensorSpec],
        weights: &[Tensor],
        offload: Offload,
        old: Option<&Self>,
    ) -> Result<Self> {
        let map = StateMap::new(specs, |tensor| weights[tensor].len(), offload);
        let mut banks = Bank::ALL.map(|_| Memory::empty(device));
        for (bank, memory) in Bank::ALL.into_iter().zip(&mut banks) {
            let bytes = map.bytes(bank);
            // A bank on the device has all of its kind or nothing, so one that stays is unchanged.
            let kept = old.map(|old| &old.banks[bank as usize]).filter(|old| !old.is_empty());
            *memory = match (bank, kept) {
                _ if bytes == 0 => continue,
                (Bank::Pinned, _) => zeroed(device, device.allocate_pinned(bytes)?)?,
                (_, Some(kept)) => kept.clone(),
                (_, None) => zeroed(device, device.allocate(bytes)?)?,
            };
        }

        let mut states = Vec::new();
        for (homes, weight) in map.homes.iter().zip(weights) {
            let [master, momentum, variance] = homes.map(|home| {
                let view = home.map(|home| {
                    let (memory, offset) =
                        (&banks[home.bank as usize], home.start / home.dtype.bytes());
                    Tensor::view(memory, home.dtype, offset, weight.shape(), None)
                });
                view.transpose()
            });
            let momentum =
                momentum?.ok_or_else(|| Error::Plan("a tensor has no momentum".into()))?;
            states.push(State { momentum, variance: variance?, master: master?, steps: 0 });
        }
        Ok(Self { states, banks })
    }

    pub fn bank(&self, bank: Bank) -> &Memory {
        &self.banks[bank as usize]
    }
}

fn zeroed(device: &Device, memory: Memory) -> Result<Memory> {
    device.fill(&memory, 0).map(|()| memory)
}
