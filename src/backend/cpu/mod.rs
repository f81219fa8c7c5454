//! The CPU backend. It runs a plan one operation at a time, with the bits that Hopper gives.

mod kernels;
mod order;
mod product;

use kernels::Kernels;
use orthostep_oracle::tensor_core::Simd;

use super::{Bindings, Mover, Workspace};
use crate::plan::{Plan, Role, Work};
use crate::{Device, Memory, Result};

/// A NaN in every type.
const POISON: u8 = 0xff;

pub(super) fn product_kernel() -> String {
    format!("tensor-core model ({})", Simd::detect().name())
}

pub(super) fn guard(plan: &Plan, bindings: &Bindings, verdict: &Memory) -> Result<()> {
    for span in &plan.guard {
        let mut gradient = Vec::new();
        bindings.get(span.tensor, Role::Gradient)?.load(span.elements.clone(), &mut gradient)?;
        if !gradient.iter().all(|g| g.abs() <= bindings.rates[span.tensor].guard_limit) {
            return verdict.with_host_mut(0..4, |word| {
                let earlier = u32::from_le_bytes(bytemuck::pod_read_unaligned(word));
                word.copy_from_slice(&earlier.min(span.tensor as u32).to_le_bytes());
            });
        }
    }
    Ok(())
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
    let kernels = Kernels { bindings, workspace };
    let run = |work: &Work| match work {
        Work::Momentum(items) => items.iter().try_for_each(|item| kernels.momentum(item)),
        Work::SumSquares(items) => items.iter().try_for_each(|item| kernels.sum_squares(item)),
        Work::Norms(norms) => kernels.norms(norms),
        Work::Normalise { moves, factors, .. } => kernels.normalise(moves, *factors),
        Work::Product(product) => kernels.product(product),
        Work::Copy(moves) => moves.iter().try_for_each(|item| kernels.copy(item)),
        Work::Update(items) => items.iter().try_for_each(|item| kernels.update(item)),
        Work::AdamW(spans) => spans.iter().try_for_each(|span| kernels.adamw(span)),
        Work::QkClip(items) => items.iter().try_for_each(|item| kernels.qk_clip(item)),
        Work::Reduce(reduce) => kernels.reduce(reduce),
        work @ (Work::Exchange(_) | Work::Fetch(_) | Work::WriteBack(_)) => transfer(device, work),
    };
    order.into_iter().map(|index| &plan.ops[index]).try_for_each(|op| {
        device.traced(device, op.queue(), || (op.work.name(), None), || run(&op.work))
    })
}
