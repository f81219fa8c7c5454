//! The CUDA backend. It issues a plan's operations on their streams, and returns without waiting.

pub(crate) mod cache;
mod elementwise;
mod launches;
pub(crate) mod nvrtc;
mod product;
mod table;
mod tiling;

use std::collections::HashMap;

use bytemuck::{bytes_of, cast_slice};
use launches::Launch;
pub(super) use launches::Launches;
use product::Problem;
use table::BindingTable;
pub(crate) use tiling::{Card, Tiler};

use super::{Bindings, Mover, Workspace};
use crate::device::driver::Stream;
use crate::kernel::Variant;
use crate::plan::{Arena, Matrices, Plan, Queue, Slot, Work};
use crate::{Device, Memory, ProductKernel, Result};

/// The tables that an engine would hold for one plan, with this many tensors and clip factors.
#[cfg(feature = "cli")]
pub(crate) fn table_bytes(
    plan: &Plan,
    tiler: &Tiler,
    tensors: usize,
    factors: usize,
) -> Result<usize> {
    let launches = size_of_val(launches::Tables::new(plan, tiler)?.words.as_slice());
    Ok(launches + BindingTable::lay_out(tensors, factors).1)
}

pub(super) struct Runner {
    /// In the order of [`Queue`]. The caller's stream stands in for each until a plan uses it.
    queues: [Device; Queue::COUNT],
    compute: Stream,
    table: BindingTable,
}

impl Runner {
    pub fn new(
        device: &Device,
        stream: &Stream,
        tensors: usize,
        clip_factors: usize,
    ) -> Result<Self> {
        let table = BindingTable::new(device, tensors, clip_factors)?;
        Ok(Self { queues: std::array::from_fn(|_| device.clone()), compute: stream.clone(), table })
    }

    pub fn table_bytes(&self) -> usize {
        self.table.bytes()
    }

    pub fn prepare(&mut self, plan: &Plan, kernel: ProductKernel) -> Result<Launches> {
        let ([compute, others @ ..], gpu) = (&mut self.queues, self.compute.gpu());
        for (device, &queue) in others.iter_mut().zip(&Queue::ALL[1..]) {
            if device.raw_stream() == compute.raw_stream() && plan.uses(queue) {
                *device = compute.fork(queue == Queue::Exchange)?;
            }
        }
        Launches::new(plan, &Tiler::new(Card::of(gpu), kernel), compute, gpu)
    }

    pub fn bind(&mut self, bindings: &Bindings, workspace: &Workspace) -> Result<()> {
        self.table.bind(bindings, workspace)
    }

    pub fn guard(&self, launches: &Launches, verdict: &Memory) -> Result<()> {
        let Some(launch) = &launches.guard else { return Ok(()) };
        self.launch(
            launches,
            launch,
            &[&self.list(launches, launch), bytes_of(&verdict.address_of(&(0..4))?)],
        )
    }

    pub fn execute(
        &self,
        plan: &Plan,
        launches: &Launches,
        bindings: &Bindings,
        workspace: &Workspace,
        transfer: Mover,
    ) -> Result<()> {
        let compute = &self.queues[Queue::Compute as usize];
        let others = Queue::ALL[1..].iter().filter(|&&queue| plan.uses(queue));
        let others: Vec<&Device> = others.map(|&queue| &self.queues[queue as usize]).collect();
        others.iter().try_for_each(|other| other.wait_for(compute.mark()?.as_ref()))?;

        let mut marks = HashMap::new();
        for (index, (op, launch)) in plan.ops.iter().zip(&launches.ops).enumerate() {
            let queue = &self.queues[op.queue() as usize];
            op.waits.iter().try_for_each(|wait| queue.wait_for(marks.get(wait)))?;
            let lag = compute.lag.filter(|&(late, _)| late == op.queue());
            queue.stream().zip(lag).map_or(Ok(()), |(stream, (_, time))| stream.pause(time))?;
            match launch {
                Some(launch) => self.kernel(&op.work, launches, launch, bindings, workspace)?,
                None => transfer(queue, &op.work)?,
            }
            if launches.awaited[index] {
                marks.extend(queue.mark()?.map(|event| (index, event)));
            }
        }
        others.iter().try_for_each(|other| compute.wait_for(other.mark()?.as_ref()))
    }

    fn kernel(
        &self,
        work: &Work,
        launches: &Launches,
        launch: &Launch,
        bindings: &Bindings,
        workspace: &Workspace,
    ) -> Result<()> {
        let scratch = |offset: usize| workspace[Arena::Scratch as usize].address() + offset as u64;
        match work {
            Work::Product(product) => {
                let address = |matrices: &Matrices| {
                    let start = (matrices.start * product.operand.bytes()) as u64;
                    match matrices.slot {
                        Slot::Workspace(arena, _) => {
                            Ok(workspace[arena as usize].address() + start)
                        }
                        Slot::Tensor(tensor, role) => {
                            Ok(bindings.get(tensor, role)?.address() + start)
                        }
                    }
                };
                let tiled = matches!(launch.variant, Variant::Product { tile: Some(_), .. });
                let operands = product::operands(product, tiled, self.compute.gpu(), address)?;
                let (problem, tiles) = (Problem::of(product), launches.table_address(launch));
                let arguments = [&operands, bytes_of(&problem), bytes_of(&tiles)];
                self.launch(launches, launch, &arguments[..if tiled { 3 } else { 2 }])
            }
            Work::Norms(norms) => {
                let words = [
                    scratch(norms.sums),
                    scratch(norms.factors),
                    norms.blocks as u64,
                    norms.eps.to_bits(),
                ];
                self.launch(launches, launch, &words.each_ref().map(bytes_of))
            }
            Work::Normalise { factors, .. } => self.launch(
                launches,
                launch,
                &[&self.list(launches, launch), bytes_of(&scratch(*factors))],
            ),
            _ => self.launch(launches, launch, &[&self.list(launches, launch)]),
        }
    }

    /// An elementwise kernel's `Launch` argument.
    fn list(&self, launches: &Launches, launch: &Launch) -> Vec<u8> {
        let items = [launches.table_address(launch), launch.items as u64];
        [cast_slice::<_, u8>(&self.table.pointers()), cast_slice(&items)].concat()
    }

    fn launch(&self, launches: &Launches, launch: &Launch, arguments: &[&[u8]]) -> Result<()> {
        // SAFETY: the arguments above follow the kernels' signatures. A plan stays within its
        // workspace and within the shapes that it was made for, and the bound tensors were checked
        // against those. Memory is freed only when the GPU is idle, or in stream order.
        unsafe {
            self.compute.launch(
                launches.functions[&launch.variant],
                launch.grid,
                launch.starts_early,
                arguments,
            )
        }
    }
}
