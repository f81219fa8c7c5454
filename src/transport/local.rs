//! Ranks that are threads of one process.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::mailbox::Mailbox;
use super::{Exchange, Transport, expect_len};
use crate::device::driver::Event;
use crate::{Memory, Result};

const OFFERS: u32 = 0;
const RECEIPTS: u32 = 1;

/// Bytes to copy, and the point in the sender's stream from which they may be. A receipt names the
/// same bytes, with the point in the receiver's stream from which they may be reused.
struct Letter {
    memory: Memory,
    bytes: Range<usize>,
    ready: Option<Arc<Event>>,
}

/// The transport between threads, all on the CPU or all on one GPU. On a GPU, give each rank a
/// [`Device`](crate::Device) of its own; the copies are then ordered by events, as NCCL's would be.
pub struct Local {
    mailbox: Arc<Mailbox<Letter>>,
    rank: usize,
    world_size: usize,
    time_limit: Duration,
}

impl Local {
    /// One transport for each rank. A rank that waits longer than `time_limit` fails them all.
    pub fn group(world_size: usize, time_limit: Duration) -> Vec<Self> {
        let mailbox = Arc::new(Mailbox::new());
        let of_rank = |rank| Self { mailbox: mailbox.clone(), rank, world_size, time_limit };
        (0..world_size).map(of_rank).collect()
    }
}

impl Transport for Local {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn all_to_all(&self, exchange: &Exchange) -> Result<()> {
        let Exchange { device, memory, sends, receives } = *exchange;
        let ready = device.record_event()?.map(Arc::new);
        for send in sends {
            let offer =
                Letter { memory: memory.clone(), bytes: send.bytes.clone(), ready: ready.clone() };
            self.mailbox.post((self.rank, send.peer, OFFERS), offer);
        }
        for receive in receives {
            let offer = self.mailbox.take((receive.peer, self.rank, OFFERS), self.time_limit)?;
            expect_len(receive, offer.bytes.len())?;
            device.wait_for(offer.ready.as_deref())?;
            device.copy(memory, receive.bytes.start, &offer.memory, offer.bytes.clone())?;
            let receipt = Letter { ready: device.record_event()?.map(Arc::new), ..offer };
            self.mailbox.post((self.rank, receive.peer, RECEIPTS), receipt);
        }
        for send in sends {
            let receipt = self.mailbox.take((send.peer, self.rank, RECEIPTS), self.time_limit)?;
            device.wait_for(receipt.ready.as_deref())?;
        }
        Ok(())
    }

    fn abort(&self, reason: &str) {
        self.mailbox.fail(reason);
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.mailbox.leave(self.rank);
    }
}
