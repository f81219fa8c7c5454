//! Switches offload between steps.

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
}

impl Rank {
    fn move_state(&mut self, offload: Offload) -> Result<()> {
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
