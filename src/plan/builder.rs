//! Collects a plan's operations, and gives them their waits.

use super::staging::{Load, Ring};
use super::{ALIGNMENT_BYTES, Arena, Exchange, Op, Plan, Work};

#[derive(Default)]
pub(super) struct Builder {
    pub plan: Plan,
    last_compute: Option<usize>,
    /// The exchange that the next kernel must wait for.
    awaited: Option<usize>,
    /// Only if some state is offloaded.
    ring: Option<Ring>,
    /// The write-back of each load so far.
    write_backs: Vec<usize>,
}

impl Builder {
    pub fn new(ring: Option<Ring>) -> Self {
        let mut builder = Self::default();
        builder.need(Arena::Staging, ring.as_ref().map_or(0, Ring::bytes));
        Self { ring, ..builder }
    }

    pub fn ring(&self) -> Option<&Ring> {
        self.ring.as_ref()
    }

    /// Makes an arena at least this large.
    pub fn need(&mut self, arena: Arena, bytes: usize) {
        let size = &mut self.plan.workspace_bytes[arena as usize];
        *size = bytes.next_multiple_of(ALIGNMENT_BYTES).max(*size);
    }

    /// Adds a kernel, unless it has nothing to do. One that uses offloaded state becomes several,
    /// each between a fetch and a write-back.
    pub fn kernel(&mut self, work: Work) {
        let Some(ring) = &self.ring else { return self.compute(work, None) };
        // Only the clip comes back to state that the step has already had on the device.
        let returns = matches!(work, Work::QkClip(_));
        let earlier = self.write_backs.last().copied().filter(|_| returns);
        let slots = ring.slots;
        for Load { work, transfers } in ring.cut(work, self.write_backs.len()) {
            if transfers.is_empty() {
                self.compute(work, None);
                continue;
            }
            let last_in_slot = self.write_backs.iter().nth_back(slots - 1).copied();
            let fetch = self.push(Work::Fetch(transfers.clone()), last_in_slot.max(earlier));
            self.compute(work, Some(fetch));
            let write_back = self.push(Work::WriteBack(transfers), self.last_compute);
            self.write_backs.push(write_back);
        }
    }

    /// Adds an exchange that starts after every kernel so far.
    pub fn exchange(&mut self, exchange: Exchange) -> usize {
        self.push(Work::Exchange(exchange), self.last_compute)
    }

    /// Makes later kernels wait for an exchange.
    pub fn await_exchange(&mut self, exchange: Option<usize>) {
        self.awaited = self.awaited.max(exchange);
    }

    fn compute(&mut self, work: Work, fetch: Option<usize>) {
        if !work.is_empty() {
            let waits = self.awaited.take().into_iter().chain(fetch);
            self.last_compute = Some(self.push(work, waits));
        }
    }

    fn push(&mut self, work: Work, waits: impl IntoIterator<Item = usize>) -> usize {
        self.plan.ops.push(Op { work, waits: waits.into_iter().collect() });
        self.plan.ops.len() - 1
    }
}
