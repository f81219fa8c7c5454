//! Collects a plan's operations, and gives them their waits.

use super::graph::{ALIGNMENT_BYTES, Op, Plan};
use super::staging::{Load, StagingRing};
use crate::op::{Arena, Fetch, Messages, Work, WriteBack};

#[derive(Default)]
pub(super) struct PlanBuilder {
    pub plan: Plan,
    /// What [`Op::overlaps`] and [`Op::is_mixed`] are for the operations that are added.
    pub overlaps: bool,
    pub is_mixed: bool,
    last_compute: Option<usize>,
    /// The exchange that the next kernel must wait for.
    awaited: Option<usize>,
    /// Only if some state is offloaded.
    ring: Option<StagingRing>,
    /// The write-back of each load so far.
    write_backs: Vec<usize>,
}

impl PlanBuilder {
    pub fn new(ring: Option<StagingRing>) -> Self {
        let mut builder = Self::default();
        builder.need(Arena::Staging, ring.as_ref().map_or(0, StagingRing::bytes));
        Self { ring, ..builder }
    }

    pub fn ring(&self) -> Option<&StagingRing> {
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
        let buffers = ring.buffers;
        for Load { work, transfers } in ring.cut(work, self.write_backs.len()) {
            if transfers.is_empty() {
                self.compute(work, None);
                continue;
            }
            let last_user = self.write_backs.iter().nth_back(buffers - 1).copied();
            let fetch = self.push(Work::Fetch(Fetch(transfers.clone())), last_user.max(earlier));
            self.compute(work, Some(fetch));
            let write_back = self.push(Work::WriteBack(WriteBack(transfers)), self.last_compute);
            self.write_backs.push(write_back);
        }
    }

    /// Adds an exchange that starts after every kernel so far.
    pub fn exchange(&mut self, exchange: Messages) -> usize {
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
        self.plan.ops.push(Op {
            work,
            waits: waits.into_iter().collect(),
            overlaps: self.overlaps,
            is_mixed: self.is_mixed,
        });
        self.plan.ops.len() - 1
    }
}
