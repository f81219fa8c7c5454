//! Ranks that are threads of one process.

use std::sync::Arc;
use std::time::Duration;

use super::mailbox::Mailbox;
use super::{Exchange, Message, Transport, expect_len};
use crate::device::driver::Event;
use crate::{Error, Memory, Result};

/// What a rank tells all others. Before the copies it offers its messages, from a point in its stream
/// on. After them it gives the point from which the bytes that it has read may be reused.
#[derive(Clone)]
struct Notice {
    memory: Memory,
    /// In order of peer.
    sends: Arc<[Message]>,
    ready: Option<Arc<Event>>,
}

/// The transport between threads, all on the CPU or all on one GPU. On a GPU, give each rank a
/// [`Device`](crate::Device) of its own; the copies are then ordered by events, as NCCL's would be.
pub struct Local {
    mailbox: Arc<Mailbox<Arc<[Notice]>>>,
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

    /// Every rank's notice, in rank order. They go through rank 0, since a letter between every two
    /// of a thousand ranks would take most of their time.
    fn share(&self, own: Notice) -> Result<Arc<[Notice]>> {
        let take = |from| self.mailbox.take((from, self.rank, 0), self.time_limit);
        if self.rank > 0 {
            self.mailbox.post((self.rank, 0, 0), [own].into());
            return take(0);
        }
        let others = (1..self.world_size).map(|rank| Ok(take(rank)?[0].clone()));
        let all: Arc<[Notice]> = [Ok(own)].into_iter().chain(others).collect::<Result<_>>()?;
        (1..self.world_size).for_each(|rank| self.mailbox.post((0, rank, 0), all.clone()));
        Ok(all)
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
        let mut sorted = sends.to_vec();
        sorted.sort_by_key(|send| send.peer);
        let notice = |memory, sends: Vec<Message>| {
            self.share(Notice {
                memory,
                sends: sends.into(),
                ready: device.record_event()?.map(Arc::new),
            })
        };
        let offers = notice(memory.clone(), sorted)?;
        for receive in receives {
            let offer = of_peer(&offers, receive)?;
            let at = offer.sends.binary_search_by_key(&self.rank, |send| send.peer);
            let bytes = at.map_or(0..0, |at| offer.sends[at].bytes.clone());
            expect_len(receive, bytes.len())?;
            device.wait_for(offer.ready.as_deref())?;
            device.copy(memory, receive.bytes.start, &offer.memory, bytes)?;
        }
        // No rank holds on to another's memory once the exchange is over.
        drop(offers);
        let receipts = notice(Memory::empty(device), Vec::new())?;
        sends
            .iter()
            .try_for_each(|send| device.wait_for(of_peer(&receipts, send)?.ready.as_deref()))
    }

    fn abort(&self, reason: &str) {
        self.mailbox.fail(reason);
    }
}

fn of_peer<'a>(notices: &'a [Notice], Message { peer, .. }: &Message) -> Result<&'a Notice> {
    notices.get(*peer).ok_or_else(|| Error::Transport(format!("there is no rank {peer}")))
}

impl Drop for Local {
    fn drop(&mut self) {
        self.mailbox.leave(self.rank);
    }
}
