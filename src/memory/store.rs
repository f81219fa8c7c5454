//! Holds state in its banks, and moves it between the device and the host.

use super::State;
use crate::plan::{Bank, Location, StateMap, TensorSpec};
use crate::{Device, Memory, Offload, Result, Tensor};

pub(crate) struct Store {
    pub states: Vec<State>,
    pub map: StateMap,
    /// In the order of [`Bank`].
    pub banks: [Memory; Bank::ALL.len()],
}

impl Store {
    /// Zeros, or else the state of `old` under another mode. That store is left as it is, and shares
    /// the banks that stay.
    pub fn new(
        device: &Device,
        (specs, weights): (&[TensorSpec], &[Tensor]),
        rank: usize,
        offload: Offload,
        old: Option<&Self>,
    ) -> Result<Self> {
        let map = StateMap::new(specs, rank, |tensor| weights[tensor].shape().into(), offload);
        // A bank on the device has all of its kind or nothing, so one that stays is unchanged.
        let stays =
            |bank| old.filter(|_| bank != Bank::Pinned).map(|old| &old.banks[bank as usize]);
        let mut store = Self::arrange(device, &map, stays)?;
        old.map_or(Ok(()), |old| store.copy_from(old, device)).map(|()| store)
    }

    /// Room for other state, in this store's own banks where they are large enough. Nothing is
    /// written to those, so this store is whole until the caller writes to the new one.
    pub fn overlaid(&self, device: &Device, map: &StateMap) -> Result<Self> {
        Self::arrange(device, map, |bank| Some(&self.banks[bank as usize]))
    }

    fn arrange<'a>(
        device: &Device,
        map: &StateMap,
        spare: impl Fn(Bank) -> Option<&'a Memory>,
    ) -> Result<Self> {
        let mut banks = Bank::ALL.map(|_| Memory::empty(device));
        for (bank, memory) in Bank::ALL.into_iter().zip(&mut banks) {
            let bytes = map.bytes[bank as usize];
            *memory = match (bank, spare(bank).filter(|spare| spare.len() >= bytes)) {
                _ if bytes == 0 => continue,
                (_, Some(spare)) => spare.clone(),
                (Bank::Pinned, None) => zeroed(device.allocate_pinned(bytes)?)?,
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
        let states = map.locations.iter().map(state).collect::<Result<_>>()?;
        Ok(Self { states, map: map.clone(), banks })
    }

    pub fn clear(&self) -> Result<()> {
        self.banks.iter().try_for_each(|bank| bank.device().fill(bank, 0))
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
