//! The CPU backend. It runs a plan one operation at a time, with the bits that a GPU gives.

mod memory;
mod order;

use orthostep_oracle::tensor_core::Simd;

use super::bindings::{Bound, Mover};
use crate::plan::{Op, Plan};
use crate::{Device, Result};

/// A NaN in every type.
const POISON: u8 = 0xff;

pub(super) fn product_kernel() -> String {
    format!("tensor-core model ({})", Simd::detect().name())
}

pub(super) fn execute(plan: &Plan, bound: &Bound, device: &Device, transfer: Mover) -> Result<()> {
    let order = match device.order_seed {
        Some(seed) => {
            bound.workspace.iter().try_for_each(|arena| device.fill(arena, POISON))?;
            order::shuffled(plan, seed, device.lag.map(|(queue, _)| queue))
        }
        None => (0..plan.ops.len()).collect(),
    };
    let run =
        |op: &Op| if op.is_kernel() { op.work.run(bound) } else { transfer(device, &op.work) };
    let mut ops = order.into_iter().map(|index| &plan.ops[index]);
    ops.try_for_each(|op| device.traced((device, op.queue()), op.work.name(), || None, || run(op)))
}
