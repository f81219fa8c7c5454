//! Picks one of the orders in which a GPU's streams might run a plan.

use std::collections::VecDeque;

use crate::plan::{Plan, Queue};
use crate::random::mix;

/// Keeps each stream's order and every wait, and leaves the rest to the seed. A missing wait shows
/// when one stream runs far ahead, so two seeds in three always favour one of them.
pub(super) fn shuffled(plan: &Plan, seed: u64) -> Vec<usize> {
    let mut queues: [VecDeque<usize>; Queue::COUNT] = Default::default();
    plan.ops
        .iter()
        .enumerate()
        .for_each(|(index, op)| queues[op.queue() as usize].push_back(index));
    let mut done = vec![false; plan.ops.len()];
    let mut order = Vec::new();
    loop {
        let favoured = match seed as usize % (Queue::COUNT + 1) {
            Queue::COUNT => mix(mix(seed) ^ order.len() as u64) as usize % Queue::COUNT,
            queue => queue,
        };
        let ready = |queue: &usize| {
            queues[*queue]
                .front()
                .is_some_and(|&op| plan.ops[op].waits.iter().all(|&wait| done[wait]))
        };
        let queue = (favoured..Queue::COUNT).chain(0..favoured).find(ready);
        let Some(op) = queue.and_then(|queue| queues[queue].pop_front()) else { return order };
        done[op] = true;
        order.push(op);
    }
}
