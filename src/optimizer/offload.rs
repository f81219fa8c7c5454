//! Offload between steps: switching it, and moving its state while the caller computes.

use itertools::Itertools;

use super::{Optimizer, Rank};
use crate::memory::Store;
use crate::{Offload, Result};

impl Optimizer {
    /// What is kept on the host.
    pub fn offload(&self) -> Offload {
        self.rank.settings.offload
    }

    /// Moves state to the host or back, and frees the memory that it leaves. This waits for the steps
    /// so far, and concerns this rank alone. If memory is short, the mode and the state stay as they
    /// were, or if only the workspace is missing and the state cannot go back, the next step asks for it.
    pub fn set_offload(&mut self, offload: Offload) -> Result<()> {
        let (before, Self { rank, world, .. }) = (self.offload(), self);
        if offload == before {
            return Ok(());
        }
        rank.move_state(offload)?;
        let Err(error) = rank.plan_again(world) else { return Ok(()) };
        rank.programs.release();
        // State that cannot go back has been switched. Either way, the next step plans again if need be.
        if rank.move_state(before).is_err() {
            return Ok(());
        }
        rank.plan_again(world).ok();
        Err(error)
    }

    /// Starts to bring these parameters' offloaded state to the device, after the work on the
    /// optimizer's stream so far and beside what follows. Steps then use it there, with the same bits,
    /// until its write-back begins. This concerns this rank alone, and the host does not wait.
    ///
    /// Each takes an allocation, and if one fails, nothing is fetched. Give the device a caching
    /// [`Allocator`](crate::Allocator), since the built-in one waits for the GPU whenever it frees.
    /// Meanwhile the views of [`Self::state`] are current only after [`Self::synchronize`], and must
    /// not be written. Saving and loading need no care.
    pub fn begin_fetch(&mut self, names: &[&str]) -> Result<()> {
        let tensors = self.rank.tensors_named(names)?;
        self.allocate_state()?;
        let Rank { fetched, store, programs, .. } = &mut self.rank;
        fetched.begin_fetch(&tensors, store, &programs.engine.device)
    }

    /// Starts to take what steps have made of their fetched state back to the host, in the same way.
    pub fn begin_write_back(&mut self, names: &[&str]) -> Result<()> {
        let tensors = self.rank.tensors_named(names)?;
        self.rank.fetched.begin_write_back(&tensors, &self.rank.store)
    }

    /// Makes the optimizer's stream wait for that, which it begins if need be, and frees their memory on
    /// the device. The host does not wait.
    pub fn finish_write_back(&mut self, names: &[&str]) -> Result<()> {
        self.rank.write_back(&self.rank.tensors_named(names)?)
    }

    /// Has each later step copy these parameters' fetched state to the host itself, as soon as it is done
    /// with it. Their write-back then has nothing left to do. These replace any that were named before.
    pub fn set_early_write_back(&mut self, names: &[&str]) -> Result<()> {
        self.rank.fetched.early = self.rank.tensors_named(names)?.into_iter().collect();
        Ok(())
    }

    /// The bytes of offloaded state that are on the device.
    pub fn fetched_bytes(&self) -> usize {
        self.rank.fetched.bytes()
    }
}

impl Rank {
    fn tensors_named(&self, names: &[&str]) -> Result<Vec<usize>> {
        let tensors = names.iter().map(|name| self.table.require(name));
        tensors.process_results(|tensors| tensors.unique().collect())
    }

    fn move_state(&mut self, offload: Offload) -> Result<()> {
        self.write_back_all()?;
        let (device, table, old) = (&self.programs.engine.device, &self.table, Some(&self.store));
        if self.has_state() {
            self.store =
                Store::new(device, (&table.specs, &table.weights), table.rank, offload, old)?;
        }
        self.settings.offload = offload;
        self.programs.release();
        Ok(())
    }
}
