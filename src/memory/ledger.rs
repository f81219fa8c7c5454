//! Memory by purpose.

use serde::{Deserialize, Serialize};

/// The bytes that something holds on one rank, by purpose. Weights and gradients are the caller's,
/// and are not in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ledger {
    /// Momentum, moments and master weights that are on the device.
    pub state_bytes: usize,
    /// The ring that offloaded state passes through, and any of that state that has been fetched.
    pub staging_bytes: usize,
    /// The matrices being iterated.
    pub scratch_bytes: usize,
    /// The buffers that other ranks send to and receive from.
    pub exchange_bytes: usize,
    /// Bindings, launch tables and the records by which ranks agree.
    pub table_bytes: usize,
    /// Gathered parameters that are persistent, or not yet released.
    pub gathered_bytes: usize,
    /// Released storage that is kept for later gathers.
    pub spare_bytes: usize,
    /// Offloaded state. This alone is on the host.
    pub pinned_bytes: usize,
}

impl Ledger {
    /// All that [`Settings::workspace_bytes`](crate::Settings::workspace_bytes) bounds.
    pub fn workspace_bytes(&self) -> usize {
        self.scratch_bytes + self.exchange_bytes + self.table_bytes
    }

    /// All that is on the device.
    pub fn device_bytes(&self) -> usize {
        let gathers = self.gathered_bytes + self.spare_bytes;
        self.state_bytes + self.staging_bytes + self.workspace_bytes() + gathers
    }

    /// A forecast of what the driver counts, beyond its fixed overhead. It keeps 8 bytes of page table
    /// on the device for every 4 KiB that are pinned.
    pub fn driver_bytes(&self) -> usize {
        self.device_bytes() + self.pinned_bytes / 512
    }

    /// From the size of each arena, in their order.
    pub(crate) fn of_workspace(arenas: [usize; 3], table_bytes: usize) -> Self {
        let [scratch_bytes, exchange_bytes, staging_bytes] = arenas;
        Self { scratch_bytes, exchange_bytes, staging_bytes, table_bytes, ..Self::default() }
    }

    /// With the size of each bank of state, in their order.
    pub(crate) fn with_state(self, [moments, masters, vectors, pinned_bytes]: [usize; 4]) -> Self {
        Self { state_bytes: moments + masters + vectors, pinned_bytes, ..self }
    }
}
