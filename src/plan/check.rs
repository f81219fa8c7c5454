//! The checker. It proves, without running them, that a set of plans is free of races and deadlock.

use std::collections::BTreeMap;

use super::{Op, Plan, Queue};
use crate::op::{Access, Buffer, Messages, Role};
use crate::{Error, Result};

/// Checks the plans of all of one optimizer's ranks, in rank order.
pub(crate) fn check(plans: &[Plan]) -> Result<()> {
    for (rank, plan) in plans.iter().enumerate() {
        check_accesses(plan)
            .and_then(|()| check_overlaps(plan))
            .and_then(|()| check_mixes(plan))
            .map_err(|fault| Error::Plan(format!("rank {rank}: {fault}")))?;
    }
    check_exchanges(plans).map_err(Error::Plan)
}

/// For each stream, the last operation on it that is known to have finished.
type Clock = [Option<usize>; Queue::COUNT];

/// Who last used a range.
#[derive(Clone, Copy, Default)]
struct Use {
    writer: Option<usize>,
    readers: Clock,
}

/// Every two conflicting accesses are ordered, scratch is written before it is read and stays
/// within the workspace, and gradients are not written.
fn check_accesses(plan: &Plan) -> Result<(), String> {
    let name = |op: usize| format!("operation {op} ({})", plan.ops[op].work.name());
    let mut finished_with: Vec<Clock> = Vec::new();
    let mut queues = [Clock::default(); Queue::COUNT];
    // Each entry holds from its position up to the next entry's.
    let mut uses: BTreeMap<Buffer, BTreeMap<usize, Use>> = BTreeMap::new();

    for (index, op) in plan.ops.iter().enumerate() {
        let queue = op.queue() as usize;
        let mut clock = queues[queue];
        for &wait in &op.waits {
            let other =
                finished_with.get(wait).ok_or(format!("{} waits for a later one", name(index)))?;
            clock = std::array::from_fn(|queue| clock[queue].max(other[queue]));
        }
        let finished = |other: &usize| Some(*other) <= clock[plan.ops[*other].queue() as usize];

        for Access { buffer, range, writes } in op.work.accesses() {
            let verb = if writes { "writes" } else { "reads" };
            let fault =
                |what: &str| format!("{} {verb} {range:?} of {buffer:?} {what}", name(index));
            match buffer {
                Buffer::Workspace(arena) if range.end > plan.bytes(arena) => {
                    return Err(fault("past its end"));
                }
                Buffer::Tensor(_, Role::Gradient) if writes => {
                    return Err(fault("which is the caller's"));
                }
                _ => {}
            }
            let uses = uses.entry(buffer).or_default();
            for bound in [range.start, range.end] {
                let before = uses.range(..=bound).next_back().map(|(_, used)| *used);
                uses.insert(bound, before.unwrap_or_default());
            }
            for (_, used) in uses.range_mut(range.clone()) {
                let readers = used.readers.into_iter().flatten().filter(|_| writes);
                if let Some(other) = used.writer.into_iter().chain(readers).find(|op| !finished(op))
                {
                    return Err(fault(&format!("without waiting for {}", name(other))));
                }
                if writes {
                    *used = Use { writer: Some(index), ..Use::default() };
                } else if matches!(buffer, Buffer::Workspace(_)) && used.writer.is_none() {
                    return Err(fault("before anything writes it"));
                } else {
                    used.readers[queue] = Some(index);
                }
            }
        }
        clock[queue] = Some(index);
        queues[queue] = clock;
        finished_with.push(clock);
    }
    Ok(())
}

/// An operation that may run beside the next products touches nothing that they write, and writes
/// nothing that they read.
fn check_overlaps(plan: &Plan) -> Result<(), String> {
    for (index, op) in plan.ops.iter().enumerate().filter(|(_, op)| op.overlaps) {
        let first = index + plan.ops[index..].iter().take_while(|op| op.overlaps).count();
        let products = plan.ops[first..].iter().take(plan.products_from(first).len());
        let theirs: Vec<Access> = products.flat_map(|op| op.work.accesses()).collect();
        let conflicts = |own: &Access| {
            let meets = |other: &&Access| {
                own.range.start < other.range.end && other.range.start < own.range.end
            };
            theirs
                .iter()
                .filter(meets)
                .any(|other| own.buffer == other.buffer && (own.writes || other.writes))
        };
        if let Some(Access { buffer, range, .. }) = op.work.accesses().into_iter().find(conflicts) {
            let name = op.work.name();
            return Err(format!(
                "operation {index} ({name}) shares {range:?} of {buffer:?} with the products beside it"
            ));
        }
    }
    Ok(())
}

/// Iterations that may run side by side keep to separate parts of the scratch, and none waits.
fn check_mixes(plan: &Plan) -> Result<(), String> {
    let starts = (0..plan.ops.len())
        .filter(|&op| plan.ops[op].is_mixed && (op == 0 || !plan.ops[op - 1].is_mixed));
    for first in starts {
        let mut used_until = 0;
        for (start, products) in plan.mix_from(first) {
            let ops = &plan.ops[start..start + products.len()];
            let accesses = Vec::from_iter(ops.iter().flat_map(|op| op.work.accesses()));
            let waits = ops.iter().any(|op| !op.waits.is_empty());
            if waits || accesses.iter().any(|it| it.range.start < used_until) {
                return Err(format!(
                    "the iteration at operation {start} cannot run beside its mix"
                ));
            }
            used_until = accesses.iter().map(|it| it.range.end).max().unwrap_or(used_until);
        }
    }
    Ok(())
}

/// All ranks have the same sequence of exchanges, and in each, every message has both its ends.
fn check_exchanges(plans: &[Plan]) -> Result<(), String> {
    let ranks = plans.iter().map(|plan| plan.ops.iter().filter_map(Op::exchange).collect());
    let ranks: Vec<Vec<&Messages>> = ranks.collect();
    let count = ranks.first().map_or(0, Vec::len);
    if let Some(rank) = ranks.iter().position(|own| own.len() != count) {
        let own = ranks[rank].len();
        return Err(format!("rank 0 has {count} exchanges, but rank {rank} has {own}"));
    }
    for index in 0..count {
        let mut sizes: BTreeMap<(usize, usize), [usize; 2]> = BTreeMap::new();
        for (rank, own) in ranks.iter().enumerate() {
            for send in &own[index].sends {
                sizes.entry((rank, send.peer)).or_default()[0] += send.bytes.len();
            }
            for receive in &own[index].receives {
                sizes.entry((receive.peer, rank)).or_default()[1] += receive.bytes.len();
            }
        }
        if let Some(((from, to), [sent, expected])) = sizes.iter().find(|(_, [a, b])| a != b) {
            let send = format!("in exchange {index}, rank {from} sends {sent} bytes to rank {to}");
            return Err(format!("{send}, which expects {expected}"));
        }
    }
    Ok(())
}
