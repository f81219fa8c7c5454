//! Picks one of the orders in which a GPU's streams might run a plan.

use std::collections::VecDeque;

use crate::plan::{Plan, Queue};
use crate::random::mix;

/// Keeps each stream's order and every wait, and leaves the rest to the seed. A missing wait shows
/// when one stream runs far ahead of another, so two seeds in three rank the streams once and for
/// all, with the kernels first or last. A `late` stream always comes last.
pub(super) fn shuffled(plan: &Plan, seed: u64, late: Option<Queue>) -> Vec<usize> {
    let mut queues: [VecDeque<usize>; Queue::COUNT] = Default::default();
    plan.ops.iter().zip(0..).for_each(|(op, index)| queues[op.queue() as usize].push_back(index));
    let mut done = vec![false; plan.ops.len()];
    let mut order = Vec::new();
    loop {
        let precedence = |&queue: &Queue| match (seed % 3, queue) {
            _ if late == Some(queue) => u64::MAX,
            (0, Queue::Compute) => 0,
            (1, Queue::Compute) => u64::MAX - 1,
            (2, _) => mix(mix(seed) ^ (order.len() * Queue::COUNT + queue as usize) as u64),
            _ => mix(mix(seed) ^ queue as u64),
        };
        let ready = |queue: &Queue| {
            let next = queues[*queue as usize].front();
            next.is_some_and(|&op| plan.ops[op].waits.iter().all(|&wait| done[wait]))
        };
        let queue = Queue::ALL.iter().copied().filter(ready).min_by_key(precedence);
        let Some(op) = queue.and_then(|queue| queues[queue as usize].pop_front()) else {
            return order;
        };
        done[op] = true;
        order.push(op);
    }
}
