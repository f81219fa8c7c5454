//! A plan: operations, their streams and their waits.

use crate::op::{Arena, BatchShape, GradNorm, Guard, Messages, Product, Work};
use crate::options::named;

/// What one rank does in one step.
#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    /// The gradients that the guard reads, before the host decides whether to run the rest.
    pub guard: Vec<Guard>,
    /// Those that are read then for the global norm, and are not listed above.
    pub grad_norm: Vec<GradNorm>,
    /// An order in which the operations may be issued.
    pub ops: Vec<Op>,
    /// For each [`Arena`].
    pub workspace_bytes: [usize; Arena::COUNT],
}

impl Plan {
    /// One kernel, which needs no workspace.
    pub fn of(work: Work) -> Self {
        Self { ops: vec![Op::new(work)], ..Self::default() }
    }

    /// The kernels of that first pass over the gradients.
    pub fn first_pass(&self) -> impl Iterator<Item = Work> {
        let both = [Work::Guard(self.guard.clone()), Work::GradNorm(self.grad_norm.clone())];
        both.into_iter().filter(|work| !work.is_empty())
    }

    pub fn bytes(&self, arena: Arena) -> usize {
        self.workspace_bytes[arena as usize]
    }

    /// Those that it iterates, in order.
    pub fn batches(&self) -> Vec<BatchShape> {
        let starts = self.ops.iter().filter_map(Op::product).filter(|it| it.starts_iteration());
        starts.map(Product::batch_shape).collect()
    }

    /// The products from this operation to the end of their iteration.
    pub fn products_from(&self, first: usize) -> Vec<&Product> {
        let products = self.ops[first..].iter().map_while(Op::product).enumerate();
        products
            .map_while(|(index, it)| (index == 0 || !it.starts_iteration()).then_some(it))
            .collect()
    }

    /// The iterations from this operation on that may run side by side, each with its first operation.
    pub fn mix_from(&self, first: usize) -> Vec<(usize, Vec<&Product>)> {
        let mixed = self.ops.iter().enumerate().skip(first).take_while(|(_, op)| op.is_mixed);
        let starts = mixed.filter(|(_, op)| op.product().is_some_and(Product::starts_iteration));
        starts.map(|(start, _)| (start, self.products_from(start))).collect()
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
    /// Whether it may run beside the next iteration's products, instead of before them.
    pub overlaps: bool,
    /// Set on the products of a mix (`mix.rs`), whose iterations may run side by side.
    pub is_mixed: bool,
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
    pub fn new(work: Work) -> Self {
        Self { work, waits: Vec::new(), overlaps: false, is_mixed: false }
    }

    pub fn product(&self) -> Option<&Product> {
        if let Work::Product(product) = &self.work { Some(product) } else { None }
    }

    pub fn exchange(&self) -> Option<&Messages> {
        if let Work::Exchange(messages) = &self.work { Some(messages) } else { None }
    }

    /// If not, both backends issue it alike: it moves bytes, or calls the caller's function.
    pub fn is_kernel(&self) -> bool {
        self.queue() == Queue::Compute && !matches!(self.work, Work::Function(_))
    }

    pub fn queue(&self) -> Queue {
        match self.work {
            Work::Exchange(_) => Queue::Exchange,
            Work::Fetch(_) | Work::Prefetch(_) => Queue::Fetch,
            Work::WriteBack(_) | Work::Evict(_) => Queue::WriteBack,
            _ => Queue::Compute,
        }
    }
}

/// Of every buffer in the workspace.
pub(crate) const ALIGNMENT_BYTES: usize = 256;

/// Takes the next free bytes of an arena from `cursor`.
pub(super) fn reserve(cursor: &mut usize, bytes: usize) -> usize {
    let start = cursor.next_multiple_of(ALIGNMENT_BYTES);
    *cursor = start + bytes;
    start
}

/// Of an element of a direction, of an operand, and of anything exchanged.
pub(super) const HALF_BYTES: usize = 2;
