//! Holds state in its banks, and moves it between the device and the host.

use super::State;
use crate::plan::{Bank, Location, StateMap, TensorSpec};
use crate::{Device, Memory, Offload, Result, Tensor};

pub(crate) struct Store {
    pub states: Vec<State>,
    /// In the order of [`Bank`].
    pub banks: [Memory; Bank::ALL.len()],
}

impl Store {
    /// Zeros, or else the state of `old` under another mode. That store is left as it is, and shares
    /// the banks that stay.
    pub fn new(
        device: &Device,
        specs: &[TensorSpec],
        weights: &[Tensor],
        offload: Offload,
        old: Option<&Self>,
    ) -> Result<Self> {
        let map = StateMap::new(specs, |tensor| weights[tensor].shape().into(), offload);
        let mut banks = Bank::ALL.map(|_| Memory::empty(device));
        for (bank, memory) in Bank::ALL.into_iter().zip(&mut banks) {
            let bytes = map.bytes[bank as usize];
            // A bank on the device has all of its kind or nothing, so one that stays is unchanged.
            let kept = old.map(|old| &old.banks[bank as usize]).filter(|old| !old.is_empty());
            *memory = match (bank, kept) {
                _ if bytes == 0 => continue,
                (Bank::Pinned, _) => zeroed(device.allocate_pinned(bytes)?)?,
                (_, Some(kept)) => kept.clone(),
                (_, None) => zeroed(device.allocate(bytes)?)?,
            };
        }

        let state = |locations: &Vec<_>| {
            let view = |Location { buffer, dtype, shape, bank, start }: &Location| {
                let (memory, offset) = (&banks[*bank as usize], start / dtype.bytes());
                let view = Tensor::view(memory, *dtype, offset, shape, None);
                view.map(|view| (*buffer, view))
            };
            State::new(locations.iter().map(view).collect::<Result<_>>()?, 0)
        };
        let mut store =
            Self { states: map.locations.iter().map(state).collect::<Result<_>>()?, banks };
        old.map_or(Ok(()), |old| store.copy_from(old, device)).map(|()| store)
    }

    fn copy_from(&mut self, old: &Self, device: &Device) -> Result<()> {
        self.states.iter_mut().zip(&old.states).for_each(|(new, old)| new.steps = old.steps);
        let pairs = old.states.iter().zip(&self.states);
        let pairs = pairs.flat_map(|(old, new)| old.buffers().zip(new.buffers()));
        let mut moved = pairs.filter(|(old, new)| !old.1.is_same_view(new.1));
        let copy = |((_, old), (_, new)): ((_, &Tensor), (_, &Tensor))| {
            device.copy(new.memory(), new.byte_range().start, old.memory(), old.byte_range())
        };
        device.borrow(old.banks.iter().chain(&self.banks), || moved.try_for_each(copy))?;
        device.synchronize()
    }
}

fn zeroed(memory: Memory) -> Result<Memory> {
    memory.device().fill(&memory, 0).map(|()| memory)
}
