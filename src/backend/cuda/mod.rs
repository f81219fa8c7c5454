//! The CUDA backend. It issues a plan's operations on their streams, and returns without waiting.

pub(crate) mod cache;
mod elementwise;
mod launches;
pub(crate) mod nvrtc;
mod product;
mod table;

use std::collections::{HashMap, HashSet};

use bytemuck::{bytes_of, cast_slice};
use launches::Launch;
pub(super) use launches::Launches;
use product::Problem;
use table::BindingTable;

use super::{Bindings, Exchanger};
use crate::device::driver::Stream;
use crate::kernel::Variant;
use crate::plan::{Matrices, Plan, Queue, Slot, Work};
use crate::{Device, Error, Memory, ProductKernel, Result};

pub(super) struct Runner {
    /// In the order of [`Queue`]. The first is the caller's.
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
        Ok(Self { queues: [device.clone(), device.fork(true)?], compute: stream.clone(), table })
    }

    pub fn table_bytes(&self) -> usize {
        self.table.bytes()
    }

    pub fn prepare(&self, plan: &Plan, kernel: ProductKernel) -> Result<Launches> {
        Launches::new(plan, kernel, &self.queues[0], self.compute.gpu())
    }

    pub fn bind(&mut self, bindings: &Bindings, workspace: &Memory) -> Result<()> {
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
        workspace: &Memory,
        exchange: Exchanger,
    ) -> Result<()> {
        let [compute, exchanges] = &self.queues;
        let awaited: HashSet<usize> =
            plan.ops.iter().flat_map(|op| op.waits.iter().copied()).collect();
        let has_exchanges = plan.ops.iter().any(|op| op.queue() == Queue::Exchange);
        if has_exchanges {
            exchanges.wait_for(compute.mark()?.as_ref())?;
        }

        let mut marks = HashMap::new();
        for (index, (op, launch)) in plan.ops.iter().zip(&launches.ops).enumerate() {
            let queue = &self.queues[op.queue() as usize];
            op.waits.iter().try_for_each(|wait| queue.wait_for(marks.get(wait)))?;
            match (&op.work, launch) {
                (Work::Exchange(messages), _) => exchange(queue, messages)?,
                (work, Some(launch)) => self.kernel(work, launches, launch, bindings, workspace)?,
                (work, None) => return Err(Error::Plan(format!("{} has no launch", work.name()))),
            }
            if awaited.contains(&index) {
                marks.extend(queue.mark()?.map(|event| (index, event)));
            }
        }

        if has_exchanges {
            compute.wait_for(exchanges.mark()?.as_ref())?;
        }
        Ok(())
    }

    fn kernel(
        &self,
        work: &Work,
        launches: &Launches,
        launch: &Launch,
        bindings: &Bindings,
        workspace: &Memory,
    ) -> Result<()> {
        let scratch = |offset: usize| workspace.address() + offset as u64;
        match work {
            Work::Product(product) => {
                let address = |matrices: &Matrices| {
                    let start = (matrices.start * product.operand.bytes()) as u64;
                    match matrices.slot {
                        Slot::Workspace(_) => Ok(workspace.address() + start),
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
                launches.starts_early,
                arguments,
            )
        }
    }
}
