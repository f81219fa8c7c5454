//! Runs the copies of offloaded state between steps, beside whatever the caller's stream does.

use std::sync::{Arc, Mutex};

use crate::device::driver::Event;
use crate::op::{Evict, Prefetch, Work};
use crate::plan::{Op, Queue};
use crate::util::lock;
use crate::{Device, Error, Memory, Result, Tensor};

/// One for each direction.
pub(crate) struct CopyStreams {
    device: Device,
    fetch: Device,
    write_back: Device,
}

type Copying = Box<dyn FnOnce() -> Result<()> + Send>;

/// Copies that have begun. Dropping this joins them, so memory that is freed afterwards is safe.
pub(crate) struct PendingCopy {
    device: Device,
    end: Option<Arc<Event>>,
    /// In a seeded order, the CPU backend copies as late as it may, so that a missing join shows.
    postponed: Mutex<Option<Copying>>,
}

impl CopyStreams {
    pub fn new(device: &Device) -> Result<Self> {
        let (fetch, write_back) = (device.fork(false)?, device.fork(false)?);
        Ok(Self { device: device.clone(), fetch, write_back })
    }

    /// Starts a prefetch or an eviction, after all the work on the caller's stream so far. `buffers`
    /// has the device's side of each of its copies.
    pub fn begin(&self, op: Op, buffers: Vec<Tensor>, pinned: &Memory) -> Result<PendingCopy> {
        let queue = op.queue();
        let (stream, copies) = match op.work {
            Work::Prefetch(Prefetch(copies)) => (&self.fetch, copies),
            Work::Evict(Evict(copies)) => (&self.write_back, copies),
            other => return Err(Error::Plan(format!("{} is part of a step", other.name()))),
        };
        let (device, pool) = (stream.clone(), pinned.clone());
        let copying = move || {
            copies.into_iter().zip(buffers).try_for_each(|(copy, buffer)| {
                let (memory, bytes) = (buffer.memory(), buffer.byte_range());
                match queue {
                    Queue::Fetch => device.copy(memory, bytes.start, &pool, copy.pinned),
                    _ => device.copy(&pool, copy.pinned.start, memory, bytes),
                }
            })
        };
        let mut pending =
            PendingCopy { device: self.device.clone(), end: None, postponed: Mutex::default() };
        if self.device.stream().is_none() && self.device.order_seed.is_some() {
            *lock(&pending.postponed) = Some(Box::new(copying));
            return Ok(pending);
        }
        // This keeps the host from the pool until it can see the event that it must wait for.
        self.device.borrow([pinned], || {
            stream.follow(&self.device)?;
            let lag = self.device.lag.filter(|&(late, _)| late == queue);
            stream.stream().zip(lag).map_or(Ok(()), |(stream, (_, time))| stream.pause(time))?;
            let issued = copying();
            pending.end = stream.record_event()?.map(Arc::new);
            pending.end.iter().for_each(|end| pinned.read_until(end));
            issued
        })?;
        Ok(pending)
    }
}

impl PendingCopy {
    /// Makes the caller's stream wait for the copies. The host does not.
    pub fn join(&self) -> Result<()> {
        lock(&self.postponed).take().map_or(Ok(()), |copying| copying())?;
        self.device.wait_for(self.end.as_deref())
    }
}

impl Drop for PendingCopy {
    fn drop(&mut self) {
        // An error here means that the context is lost, and its memory with it.
        self.join().ok();
    }
}
