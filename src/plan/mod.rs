//! A step as data. The planner is a pure function from tensors, options and a rank to a [`Plan`]:
//! that rank's operations, each on a stream, with what it waits for. Plans name slots, never
//! addresses, and never branch.

#[cfg(any(test, feature = "cli"))]
mod access;
mod batch;
#[cfg(any(test, feature = "cli"))]
mod check;
mod chunks;
mod holding;
mod op;
mod orthogonalize;
mod schedule;
mod sections;
mod step;
#[cfg(test)]
mod tests;
mod traffic;

#[cfg(any(test, feature = "cli"))]
pub(crate) use check::check;
pub use op::Message;
pub(crate) use op::*;
pub(crate) use orthogonalize::plan_orthogonalize;
pub(crate) use schedule::{Request, Schedule, TensorSpec};

/// What one rank does in one step.
#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    /// The gradients that the guard reads, before the host decides whether to run the rest.
    pub guard: Vec<Span>,
    /// An order in which the operations may be issued.
    pub ops: Vec<Op>,
    pub workspace_bytes: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Op {
    pub work: Work,
    /// Earlier operations on other streams that must finish first.
    pub waits: Vec<usize>,
}

/// Operations on one stream run in the plan's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    Compute,
    Exchange,
}

impl Queue {
    pub const COUNT: usize = 2;
}

impl Op {
    pub fn queue(&self) -> Queue {
        if matches!(self.work, Work::Exchange(_)) { Queue::Exchange } else { Queue::Compute }
    }
}

/// Collects operations, and gives them their waits.
#[derive(Default)]
struct Builder {
    plan: Plan,
    last_compute: Option<usize>,
    /// The exchange that the next kernel must wait for.
    awaited: Option<usize>,
}

impl Builder {
    /// Adds a kernel, unless it has nothing to do.
    fn kernel(&mut self, work: Work) {
        if !work.is_empty() {
            self.last_compute = Some(self.plan.ops.len());
            self.plan.ops.push(Op { work, waits: self.awaited.take().into_iter().collect() });
        }
    }

    /// Adds an exchange that starts after every kernel so far.
    fn exchange(&mut self, exchange: Exchange) -> usize {
        let waits = self.last_compute.into_iter().collect();
        self.plan.ops.push(Op { work: Work::Exchange(exchange), waits });
        self.plan.ops.len() - 1
    }

    /// Makes later kernels wait for an exchange.
    fn await_exchange(&mut self, exchange: Option<usize>) {
        self.awaited = self.awaited.max(exchange);
    }

    /// Takes the next free bytes of the workspace from `cursor`.
    fn reserve(&mut self, cursor: &mut usize, bytes: usize) -> usize {
        let start = cursor.next_multiple_of(ALIGNMENT_BYTES);
        *cursor = start + bytes;
        self.plan.workspace_bytes =
            self.plan.workspace_bytes.max(cursor.next_multiple_of(ALIGNMENT_BYTES));
        start
    }
}

/// Of every buffer in the workspace.
const ALIGNMENT_BYTES: usize = 256;
/// Of an element of a direction, of an operand, and of anything exchanged.
const HALF_BYTES: usize = 2;
