//! How ranks exchange bytes. There is one data operation, an uneven all-to-all.

mod local;
mod mailbox;
mod nccl;
mod process_group;
mod segments;
mod watchdog;

pub use local::Local;
pub(crate) use mailbox::Mailbox;
pub use nccl::Nccl;
pub(crate) use process_group::{Fingerprint, Posted, Prepared, ProcessGroup};
pub use segments::Registration;
/// For the Python package's transport. It is not part of the API.
#[doc(hidden)]
pub use watchdog::Watchdog;

pub use crate::op::Message;
use crate::{Device, Error, Memory, Result};

/// One rank's connection to the others. No call may wait without a time limit. Its rank and its
/// world size are read once.
pub trait Transport: Send + Sync {
    /// This rank.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn world_size(&self) -> usize;

    /// Sends and receives. Every rank makes the same calls in the same order, even one that has no
    /// messages. An implementation either queues its work on the exchange's stream, or blocks and
    /// uses [`Exchange::read`] and [`Exchange::write`].
    fn all_to_all(&self, exchange: &Exchange) -> Result<()>;

    /// Several all-to-alls on one stream and in separate bytes, which may run at once.
    fn all_to_all_together(&self, exchanges: &[Exchange]) -> Result<()> {
        exchanges.iter().try_for_each(|exchange| self.all_to_all(exchange))
    }

    /// A buffer that will be used for many exchanges. Every rank asks for the same sizes in the
    /// same order, and once all have them, calls [`Self::register`]. It must be on `device`, have at
    /// least `bytes` and on a GPU be aligned to 256, or it is refused.
    fn allocate(&self, device: &Device, bytes: usize) -> Result<Memory> {
        device.allocate(bytes)
    }

    /// Makes the buffers that are new since the last call ready for exchanges.
    fn register(&self) -> Result<()> {
        Ok(())
    }

    /// How those buffers are registered. `None` if there are none, or the transport has no such thing.
    fn registration(&self) -> Option<Registration> {
        None
    }

    /// Reports a failure of work that was queued earlier.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Gives up, so that the other ranks need not wait for their time limit.
    fn abort(&self, _reason: &str) {}
}

/// One uneven all-to-all, as one rank sees it. There is at most one message each way for a peer.
#[non_exhaustive]
pub struct Exchange<'a> {
    /// The stream on which the bytes to send are ready, and on which those received are awaited.
    pub device: &'a Device,
    /// Holds every message.
    pub memory: &'a Memory,
    /// What to send. Several messages may be the same bytes.
    pub sends: &'a [Message],
    /// What to receive.
    pub receives: &'a [Message],
}

impl Exchange<'_> {
    /// Waits for a message to send, and copies it to the host.
    pub fn read(&self, send: &Message) -> Result<Vec<u8>> {
        self.device.read(self.memory, send.bytes.clone())
    }

    /// Delivers a received message from the host.
    pub fn write(&self, receive: &Message, bytes: &[u8]) -> Result<()> {
        expect_len(receive, bytes.len())?;
        self.device.write(self.memory, receive.bytes.start, bytes)
    }
}

fn expect_len(receive: &Message, len: usize) -> Result<()> {
    let (peer, expected) = (receive.peer, receive.bytes.len());
    if len != expected {
        let reason = format!("rank {peer} sent {len} bytes, not the {expected} expected");
        return Err(Error::Transport(reason));
    }
    Ok(())
}
