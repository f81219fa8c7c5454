//! The operations that only move bytes. They have no kernel, and both backends run them alike.

use super::*;

/// The bytes that go to, or come from, one other rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// The other rank.
    pub peer: usize,
    /// Where the bytes are in the exchange's memory. Never empty.
    pub bytes: Range<usize>,
}

/// An uneven all-to-all within the exchange arena.
#[derive(Clone, Debug)]
pub(crate) struct Messages {
    pub sends: Vec<Message>,
    pub receives: Vec<Message>,
}

impl Operation for Messages {
    const NAME: &'static str = "exchange";

    fn accesses(&self, all: &mut Accesses) {
        for (writes, messages) in [(READ, &self.sends), (WRITE, &self.receives)] {
            for Message { bytes, .. } in messages {
                all.bytes(writes, Arena::Exchange, bytes.start, bytes.len());
            }
        }
    }
}

/// Bytes of the pinned pool, and the byte of the staging arena where they are while on the device.
#[derive(Clone, Debug)]
pub(crate) struct Transfer {
    pub pinned: Range<usize>,
    pub staging: usize,
}

impl Transfer {
    fn accesses(&self, fetches: bool, all: &mut Accesses) {
        all.bytes(fetches, Arena::Staging, self.staging, self.pinned.len());
        all.0.push(Access { buffer: Buffer::Pinned, range: self.pinned.clone(), writes: !fetches });
    }
}

/// From the pinned pool to the staging arena.
#[derive(Clone, Debug)]
pub(crate) struct Fetch(pub Vec<Transfer>);

impl Operation for Fetch {
    const NAME: &'static str = "fetch";

    fn accesses(&self, all: &mut Accesses) {
        self.0.iter().for_each(|transfer| transfer.accesses(true, all));
    }
}

/// From the staging arena to the pinned pool.
#[derive(Clone, Debug)]
pub(crate) struct WriteBack(pub Vec<Transfer>);

impl Operation for WriteBack {
    const NAME: &'static str = "write_back";

    fn accesses(&self, all: &mut Accesses) {
        self.0.iter().for_each(|transfer| transfer.accesses(false, all));
    }
}

/// All of one offloaded buffer, and its bytes in the pinned pool.
#[derive(Clone, Debug)]
pub(crate) struct StateCopy {
    pub tensor: usize,
    pub role: Role,
    pub len: usize,
    pub pinned: Range<usize>,
}

impl StateCopy {
    fn accesses(&self, fetches: bool, all: &mut Accesses) {
        all.span(fetches, &Span::new(self.tensor, 0..self.len), self.role);
        all.0.push(Access { buffer: Buffer::Pinned, range: self.pinned.clone(), writes: !fetches });
    }
}

/// Between steps, from the pinned pool to the tensors' own slots.
#[derive(Clone, Debug)]
pub(crate) struct Prefetch(pub Vec<StateCopy>);

impl Operation for Prefetch {
    const NAME: &'static str = "prefetch";

    fn accesses(&self, all: &mut Accesses) {
        self.0.iter().for_each(|copy| copy.accesses(true, all));
    }
}

/// From the tensors' own slots to the pinned pool, between steps or at the end of one.
#[derive(Clone, Debug)]
pub(crate) struct Evict(pub Vec<StateCopy>);

impl Operation for Evict {
    const NAME: &'static str = "evict";

    fn accesses(&self, all: &mut Accesses) {
        self.0.iter().for_each(|copy| copy.accesses(false, all));
    }
}
