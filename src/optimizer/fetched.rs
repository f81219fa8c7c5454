//! The offloaded state that is on the device between steps. The pinned pool stays its home.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::backend::{CopyStreams, PendingCopy};
use crate::memory::Store;
use crate::op::{Evict, Prefetch, Role, Work};
use crate::plan::{ALIGNMENT_BYTES, Bank, Location, Op};
use crate::{Device, Result, Tensor};

#[derive(Default)]
pub(super) struct Fetched {
    /// Made for the first fetch.
    streams: Option<CopyStreams>,
    tensors: BTreeMap<usize, FetchedState>,
    /// The tensors that a step writes back itself, if it finds them fetched.
    pub early: BTreeSet<usize>,
}

struct FetchedState {
    /// The last that began. It comes before the buffers, so that it is joined before they are freed.
    copy: Arc<PendingCopy>,
    buffers: Vec<(Role, Tensor)>,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The pinned pool has the same values.
    Unchanged,
    Changed,
    /// No step will use it, and it is freed when its write-back is finished.
    Leaving,
}

impl Fetched {
    /// In rising order.
    pub fn tensors(&self) -> Vec<usize> {
        self.tensors.keys().copied().collect()
    }

    pub fn buffers(&self, tensor: usize) -> &[(Role, Tensor)] {
        self.tensors.get(&tensor).map_or(&[], |state| &state.buffers)
    }

    pub fn bytes(&self) -> usize {
        let buffers = self.tensors.values().flat_map(|state| &state.buffers);
        buffers.map(|(_, buffer)| buffer.byte_range().len()).sum()
    }

    /// Of those of these distinct tensors that are not on the device yet.
    pub fn begin_fetch(&mut self, tensors: &[usize], store: &Store, device: &Device) -> Result<()> {
        self.free_leaving(tensors)?;
        let is_wanted = |&tensor: &usize| {
            !self.tensors.contains_key(&tensor) && store.map.copies(tensor).any(|it| it.len > 0)
        };
        let wanted: Vec<usize> = tensors.iter().copied().filter(is_wanted).collect();
        let copies = Vec::from_iter(wanted.iter().flat_map(|&tensor| store.map.copies(tensor)));
        if copies.is_empty() {
            return Ok(());
        }
        let states = wanted.iter().map(|&tensor| allocate(tensor, store, device));
        let states = states.collect::<Result<Vec<_>>>()?;

        let streams = match &mut self.streams {
            Some(streams) => streams,
            none => none.insert(CopyStreams::new(device)?),
        };
        let targets = states.iter().flatten().map(|(_, buffer)| buffer.clone()).collect();
        let op = Op::new(Work::Prefetch(Prefetch(copies)));
        let copy = Arc::new(streams.begin(op, targets, &store.banks[Bank::Pinned as usize])?);
        let state = |buffers| FetchedState { copy: copy.clone(), buffers, phase: Phase::Unchanged };
        self.tensors.extend(wanted.into_iter().zip(states.into_iter().map(state)));
        Ok(())
    }

    /// State that no step has changed needs no copy.
    pub fn begin_write_back(&mut self, tensors: &[usize], store: &Store) -> Result<()> {
        let copy = self.copy_changes(tensors, store)?.map(Arc::new);
        for tensor in tensors {
            let Some(state) = self.tensors.get_mut(tensor) else { continue };
            if let (Phase::Changed, Some(copy)) = (state.phase, &copy) {
                state.copy = copy.clone();
            }
            state.phase = Phase::Leaving;
        }
        Ok(())
    }

    /// Frees those of these tensors whose write-back has begun.
    pub fn free_leaving(&mut self, tensors: &[usize]) -> Result<()> {
        for tensor in tensors {
            if let Some(state) = self.tensors.get(tensor).filter(|it| it.phase == Phase::Leaving) {
                state.copy.join()?;
                self.tensors.remove(tensor);
            }
        }
        Ok(())
    }

    /// Brings the pinned pool up to date, in the order of the optimizer's stream. Nothing is freed.
    pub fn flush(&self, store: &Store) -> Result<()> {
        self.join()?;
        self.copy_changes(&self.tensors(), store)?.map_or(Ok(()), |copy| copy.join())
    }

    /// Makes the optimizer's stream wait for every copy that has begun.
    pub fn join(&self) -> Result<()> {
        self.tensors.values().try_for_each(|state| state.copy.join())
    }

    /// Once a step has been launched on all of it, which writes back the `evicted` tensors itself.
    pub fn note_step(&mut self, evicted: impl Iterator<Item = usize>) {
        self.tensors.values_mut().for_each(|state| state.phase = Phase::Changed);
        for tensor in evicted {
            self.tensors.entry(tensor).and_modify(|state| state.phase = Phase::Unchanged);
        }
    }

    /// `None` if none of these tensors has changed.
    fn copy_changes(&self, tensors: &[usize], store: &Store) -> Result<Option<PendingCopy>> {
        let is_changed =
            |it: &&usize| self.tensors.get(it).is_some_and(|it| it.phase == Phase::Changed);
        let changed = tensors.iter().filter(is_changed).copied();
        let copies = Vec::from_iter(changed.clone().flat_map(|tensor| store.map.copies(tensor)));
        let sources =
            changed.flat_map(|tensor| self.buffers(tensor)).map(|it| it.1.clone()).collect();
        let Some(streams) = self.streams.as_ref().filter(|_| !copies.is_empty()) else {
            return Ok(None);
        };
        let op = Op::new(Work::Evict(Evict(copies)));
        streams.begin(op, sources, &store.banks[Bank::Pinned as usize]).map(Some)
    }
}

/// Room for a tensor's offloaded buffers. One allocation for several tensors would be larger than the
/// blocks that activations leave in a caching allocator.
fn allocate(tensor: usize, store: &Store, device: &Device) -> Result<Vec<(Role, Tensor)>> {
    let room = |bytes: usize| bytes.next_multiple_of(ALIGNMENT_BYTES);
    let bytes = store.map.copies(tensor).map(|copy| room(copy.pinned.len())).sum();
    let (memory, mut end) = (device.allocate(bytes)?, 0);
    let place = |Location { buffer, dtype, shape, .. }: &Location| {
        let view = Tensor::view(&memory, *dtype, end / dtype.bytes(), shape, None)?;
        end += room(view.len() * dtype.bytes());
        Ok((buffer.role, view))
    };
    store.map.offloaded(tensor).map(place).collect()
}
