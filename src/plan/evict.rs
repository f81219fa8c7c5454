//! Starts fetched state on its way back to the host while the step is still running.

use std::collections::BTreeMap;

use super::graph::{Op, Plan};
use super::state::StateMap;
use crate::op::{Buffer, Evict, StateCopy, Work};

impl Plan {
    /// Evicts each of these tensors, which are in rising order, as soon as the plan is done with it.
    pub(super) fn evict_early(&mut self, map: &StateMap, tensors: &[usize]) {
        let mut last_writers = BTreeMap::new();
        let has_state = |(_, op): &(usize, &Op)| !tensors.is_empty() && !op.work.state().is_empty();
        for (index, op) in self.ops.iter().enumerate().filter(has_state) {
            for access in op.work.accesses().into_iter().filter(|access| access.writes) {
                let Buffer::Tensor(tensor, role) = access.buffer else { continue };
                let is_offloaded = map.offloaded(tensor).any(|it| it.buffer.role == role);
                if is_offloaded && tensors.binary_search(&tensor).is_ok() {
                    last_writers.insert(tensor, index);
                }
            }
        }
        let mut evictions: BTreeMap<usize, Vec<StateCopy>> = BTreeMap::new();
        for (tensor, writer) in last_writers {
            evictions.entry(self.end_of_launch(writer)).or_default().extend(map.copies(tensor));
        }
        let op = |(after, copies)| Op { waits: vec![after], ..Op::new(Work::Evict(Evict(copies))) };
        self.ops.extend(evictions.into_iter().map(op));
    }

    /// The tensors that it evicts.
    pub fn evicted(&self) -> impl Iterator<Item = usize> {
        let copies = self.ops.iter().rev().map_while(|op| match &op.work {
            Work::Evict(Evict(copies)) => Some(copies),
            _ => None,
        });
        copies.flatten().map(|copy| copy.tensor)
    }

    /// An operation that may run beside the next products is finished only with the last of them.
    fn end_of_launch(&self, op: usize) -> usize {
        let passes = self.ops[op..].iter().take_while(|op| op.overlaps).count();
        if passes == 0 { op } else { op + passes + self.products_from(op + passes).len() - 1 }
    }
}
