//! A step as data. The planner is a pure function from tensors, options and a rank to a [`Plan`]:
//! that rank's operations, each on a stream, with what it waits for. Plans name slots, never
//! addresses, and never branch.

#[cfg(any(test, feature = "cli"))]
mod access;
mod batch;
mod builder;
#[cfg(any(test, feature = "cli"))]
mod check;
mod chunks;
mod holding;
mod op;
mod orthogonalize;
mod reduce;
mod schedule;
mod sections;
mod staging;
mod state;
mod step;
#[cfg(test)]
mod tests;
mod traffic;

use builder::Builder;
#[cfg(any(test, feature = "cli"))]
pub(crate) use check::check;
pub use op::Message;
pub(crate) use op::*;
pub(crate) use orthogonalize::plan_orthogonalize;
pub(crate) use reduce::plan_reduce;
pub(crate) use schedule::{Request, Schedule, TensorSpec};
pub(crate) use state::{Bank, StateMap};

use crate::options::named;

/// What one rank does in one step.
#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    /// The gradients that the guard reads, before the host decides whether to run the rest.
    pub guard: Vec<Span>,
    /// An order in which the operations may be issued.
    pub ops: Vec<Op>,
    /// For each [`Arena`].
    pub workspace_bytes: [usize; Arena::COUNT],
}

impl Plan {
    pub fn bytes(&self, arena: Arena) -> usize {
        self.workspace_bytes[arena as usize]
    }

    /// Those that it iterates, in order.
    #[cfg(feature = "cli")]
    pub fn batches(&self) -> Vec<crate::kernel::BatchShape> {
        let starts = self.ops.windows(2).filter(|pair| pair[0].product().is_none());
        starts.filter_map(|pair| pair[1].product().map(Product::batch_shape)).collect()
    }

    pub fn uses(&self, queue: Queue) -> bool {
        self.ops.iter().any(|op| op.queue() == queue)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Op {
    pub work: Work,
    /// Earlier operations on other streams that must finish first.
    pub waits: Vec<usize>,
}

named! {
    /// Operations on one stream run in the plan's order.
    "stream", enum Queue {
        /// Kernels, on the caller's stream.
        Compute = "compute",
        /// Traffic between ranks.
        Exchange = "exchange",
        /// Copies from the host.
        Fetch = "fetch",
        /// Copies to the host.
        WriteBack = "write-back",
    }
}

impl Queue {
    pub(crate) const COUNT: usize = Self::ALL.len();
}

impl Op {
    pub fn product(&self) -> Option<&Product> {
        if let Work::Product(product) = &self.work { Some(product) } else { None }
    }

    pub fn queue(&self) -> Queue {
        match self.work {
            Work::Exchange(_) => Queue::Exchange,
            Work::Fetch(_) => Queue::Fetch,
            Work::WriteBack(_) => Queue::WriteBack,
            _ => Queue::Compute,
        }
    }
}

/// Of every buffer in the workspace.
const ALIGNMENT_BYTES: usize = 256;

/// Takes the next free bytes of an arena from `cursor`.
fn reserve(cursor: &mut usize, bytes: usize) -> usize {
    let start = cursor.next_multiple_of(ALIGNMENT_BYTES);
    *cursor = start + bytes;
    start
}

/// Of an element of a direction, of an operand, and of anything exchanged.
const HALF_BYTES: usize = 2;
