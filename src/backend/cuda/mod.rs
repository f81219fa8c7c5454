//! The CUDA backend. It issues a plan's operations on their streams, and returns without waiting.

pub(crate) mod cache;
mod chain;
mod elementwise;
mod launches;
pub(crate) mod lowering;
pub(crate) mod nvrtc;
mod table;

use std::collections::HashMap;

use bytemuck::{bytes_of, cast_slice};
use chain::Addresses;
pub(super) use launches::Launches;
use lowering::Launch;
use table::BindingTable;

use super::{Bindings, Mover, Workspace};
use crate::device::driver::{Gpu, Grid, Stream};
use crate::kernel::{Card, Kit, Variant};
use crate::plan::{Arena, Matrices, Plan, Queue, Slot, Work};
use crate::{Device, Memory, Result};

pub(crate) fn card_of(gpu: &Gpu) -> Card {
    Card { hopper: gpu.capability == (9, 0), multiprocessors: gpu.multiprocessors }
}

/// The tables that an engine would hold for one plan, with this many tensors and clip factors.
#[cfg(feature = "cli")]
pub(crate) fn table_bytes(
    plan: &Plan,
    lowering: &lowering::Lowering,
    tensors: usize,
    factors: usize,
) -> Result<usize> {
    let launches = size_of_val(lowering.lower(plan)?.words.as_slice());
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

    pub fn prepare(&mut self, plan: &Plan, kit: &Kit) -> Result<Launches> {
        let ([compute, others @ ..], gpu) = (&mut self.queues, self.compute.gpu());
        for (device, &queue) in others.iter_mut().zip(&Queue::ALL[1..]) {
            if device.raw_stream() == compute.raw_stream() && plan.uses(queue) {
                *device = compute.fork(queue == Queue::Exchange)?;
            }
        }
        Launches::new(plan, kit, compute, gpu)
    }

    pub fn bind(&mut self, bindings: &Bindings, workspace: &Workspace) -> Result<()> {
        self.table.bind(bindings, workspace)
    }

    pub fn guard(&self, launches: &Launches, verdict: &Memory) -> Result<()> {
        let Some(launch) = &launches.lowered.guard else { return Ok(()) };
        let (list, verdict) = (self.list(launches, launch), verdict.address_of(&(0..4))?);
        self.launch(launches, launch, false, &[&list, bytes_of(&verdict)])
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
        let mut kernels = launches.lowered.launches.iter().zip(&launches.start_early).peekable();
        for (index, op) in plan.ops.iter().enumerate() {
            let queue = &self.queues[op.queue() as usize];
            op.waits.iter().try_for_each(|wait| queue.wait_for(marks.get(wait)))?;
            let lag = compute.lag.filter(|&(late, _)| late == op.queue());
            queue.stream().zip(lag).map_or(Ok(()), |(stream, (_, time))| stream.pause(time))?;
            // A launch that stands for several operations is issued with the last of them.
            if let Some((launch, &early)) =
                kernels.next_if(|(launch, _)| launch.ops.end == index + 1)
            {
                let label = || (op.work.name(), Some(launch.variant.to_string()));
                let arguments = self.arguments(&op.work, launches, launch, bindings, workspace)?;
                let arguments: Vec<&[u8]> = arguments.iter().map(Vec::as_slice).collect();
                compute.traced(queue, op.queue(), label, || {
                    self.launch(launches, launch, early, &arguments)
                })?;
            } else if op.queue() != Queue::Compute {
                compute.traced(
                    queue,
                    op.queue(),
                    || (op.work.name(), None),
                    || transfer(queue, &op.work),
                )?;
            }
            if launches.awaited[index] {
                marks.extend(queue.mark()?.map(|event| (index, event)));
            }
        }
        others.iter().try_for_each(|other| compute.wait_for(other.mark()?.as_ref()))
    }

    fn arguments(
        &self,
        work: &Work,
        launches: &Launches,
        launch: &Launch,
        bindings: &Bindings,
        workspace: &Workspace,
    ) -> Result<Vec<Vec<u8>>> {
        let scratch = |offset: usize| workspace[Arena::Scratch as usize].address() + offset as u64;
        let word = |word: u64| bytes_of(&word).to_vec();
        Ok(match (work, &launch.chain) {
            (Work::Product(product), Some(chain)) => {
                let address = |matrices: &Matrices| {
                    let base = match matrices.slot {
                        Slot::Workspace(arena, _) => workspace[arena as usize].address(),
                        Slot::Tensor(tensor, role) => bindings.get(tensor, role)?.address(),
                    };
                    Ok(base + (matrices.start * product.operand.bytes()) as u64)
                };
                if let Variant::Simple(..) = launch.variant {
                    return chain.simple_arguments(address).map(Vec::from);
                }
                let [tiles, counters, spare] =
                    [0, launches.lowered.counters, launches.lowered.spare]
                        .map(|word| launches.address_of(word));
                let addresses =
                    Addresses { tiles, counters, factors: chain.factors.map_or(0, scratch), spare };
                chain.hopper_arguments(self.compute.gpu(), address, addresses)?.into()
            }
            (Work::Norms(norms), _) => [
                scratch(norms.sums),
                scratch(norms.factors),
                norms.blocks as u64,
                norms.eps.to_bits(),
            ]
            .map(word)
            .into(),
            (Work::Normalise { factors, .. }, _) => {
                vec![self.list(launches, launch), word(scratch(*factors))]
            }
            _ => vec![self.list(launches, launch)],
        })
    }

    /// An elementwise kernel's `Launch` argument.
    fn list(&self, launches: &Launches, launch: &Launch) -> Vec<u8> {
        let items = [launches.address_of(launch.items.0), launch.items.1 as u64];
        [cast_slice::<_, u8>(&self.table.pointers()), cast_slice(&items)].concat()
    }

    fn launch(
        &self,
        launches: &Launches,
        launch: &Launch,
        early: bool,
        arguments: &[&[u8]],
    ) -> Result<()> {
        let grid = Grid { blocks: launch.blocks, threads: launch.variant.threads() };
        // SAFETY: the arguments above follow the kernels' signatures. A plan stays within its
        // workspace and within the shapes that it was made for, and the bound tensors were checked
        // against those. Memory is freed only when the GPU is idle, or in stream order.
        unsafe { self.compute.launch(launches.functions[&launch.variant], grid, early, arguments) }
    }
}
