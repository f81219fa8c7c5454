//! The CPU backend. It runs a plan one operation at a time, with the bits that Hopper gives.

mod memory;
mod order;

use memory::HostMemory;
use orthostep_oracle::tensor_core::Simd;

use super::bindings::{Bindings, Mover, Workspace};
use crate::op::Operation;
use crate::plan::{Op, Plan, Queue};
use crate::{Device, Memory, Result};

/// A NaN in every type.
const POISON: u8 = 0xff;

pub(super) fn product_kernel() -> String {
    format!("tensor-core model ({})", Simd::detect().name())
}

pub(super) fn guard(
    plan: &Plan,
    bindings: &Bindings,
    workspace: &Workspace,
    verdict: &Memory,
) -> Result<()> {
    plan.guard.run(&HostMemory { bindings, workspace, verdict: Some(verdict) })
}

pub(super) fn execute(
    plan: &Plan,
    bindings: &Bindings,
    device: &Device,
    workspace: &Workspace,
    transfer: Mover,
) -> Result<()> {
    let order = match device.order_seed {
        Some(seed) => {
            workspace.iter().try_for_each(|arena| device.fill(arena, POISON))?;
            order::shuffled(plan, seed, device.lag.map(|(queue, _)| queue))
        }
        None => (0..plan.ops.len()).collect(),
    };
    let run = |op: &Op| match op.queue() {
        Queue::Compute => op.work.run(&HostMemory { bindings, workspace, verdict: None }),
        _ => transfer(device, &op.work),
    };
    order
        .into_iter()
        .map(|index| &plan.ops[index])
        .try_for_each(|op| device.traced(device, op.queue(), || (op.work.name(), None), || run(op)))
}
