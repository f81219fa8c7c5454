//! The storage of gathered weights. It passes from one gather to the next by events, never by
//! making the host wait.

use std::sync::{Arc, Mutex};

use crate::device::driver::Event;
use crate::util::lock;
use crate::{Device, Error, Memory, Result};

/// The ends of the work that may still use some memory.
type Uses = Vec<Arc<Event>>;

pub(super) struct Pool {
    device: Device,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    /// Oldest first.
    spare: Vec<(Memory, Uses)>,
    lent_bytes: usize,
}

impl Pool {
    pub fn new(device: &Device) -> Arc<Self> {
        Arc::new(Self { device: device.clone(), contents: Mutex::default() })
    }

    /// The smallest spare storage that is at most twice too large, or else new memory.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Result<Storage> {
        let reused = {
            let spare = &mut lock(&self.contents).spare;
            let fitting =
                (0..spare.len()).filter(|&i| (bytes..=2 * bytes).contains(&spare[i].0.len()));
            fitting.min_by_key(|&index| spare[index].0.len()).map(|index| spare.remove(index))
        };
        reused.map_or_else(|| self.fresh(bytes), |(memory, uses)| Ok(self.lend(memory, uses)))
    }

    pub fn fresh(self: &Arc<Self>, bytes: usize) -> Result<Storage> {
        let memory = match self.device.allocate(bytes) {
            Err(Error::OutOfMemory { .. }) => self.trim().and_then(|_| self.device.allocate(bytes)),
            other => other,
        }?;
        Ok(self.lend(memory, Vec::new()))
    }

    fn lend(self: &Arc<Self>, memory: Memory, uses: Uses) -> Storage {
        lock(&self.contents).lent_bytes += memory.len();
        Storage { memory, uses: Mutex::new(uses), pool: self.clone() }
    }

    /// Frees the spare storage. An allocator knows only the device's own stream, so that one waits.
    pub fn trim(&self) -> Result<()> {
        let spare = std::mem::take(&mut lock(&self.contents).spare);
        spare.iter().flat_map(|(_, uses)| uses).try_for_each(|end| self.device.wait_for(Some(end)))
    }

    /// Lent, and spare.
    pub fn bytes(&self) -> (usize, usize) {
        let contents = lock(&self.contents);
        (contents.lent_bytes, contents.spare.iter().map(|(memory, _)| memory.len()).sum())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // An error here means that the context is lost, and its memory with it.
        self.trim().ok();
    }
}

/// Goes back to its pool when it is dropped.
pub(super) struct Storage {
    pub memory: Memory,
    uses: Mutex<Uses>,
    pool: Arc<Pool>,
}

impl Storage {
    /// Notes that the work given to `device` so far may use the memory. Returns the end of that work.
    pub fn used_by(&self, device: &Device) -> Result<Option<Arc<Event>>> {
        // With no event to wait for later, only waiting now is safe.
        let end = device.record_event().inspect_err(|_| _ = device.synchronize())?.map(Arc::new);
        let mut uses = lock(&self.uses);
        uses.retain(|earlier| earlier.is_done() != Ok(true));
        uses.extend(end.clone());
        Ok(end)
    }

    /// Makes `device`, which is about to overwrite the memory, wait for every use so far.
    pub fn wait_for_users(&self, device: &Device) -> Result<()> {
        lock(&self.uses).iter().try_for_each(|end| device.wait_for(Some(end)))
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let mut contents = lock(&self.pool.contents);
        contents.lent_bytes -= self.memory.len();
        contents.spare.push((self.memory.clone(), std::mem::take(&mut lock(&self.uses))));
    }
}
