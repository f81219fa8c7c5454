//! Issues a plan's operations on their streams, and returns without waiting.

use std::collections::HashMap;

use super::launches::Launches;
use super::table::BindingTable;
use crate::backend::bindings::{Bound, Mover};
use crate::backend::config::KernelConfig;
use crate::device::driver::{Function, Grid, Stream};
use crate::op::{Addresses, Arena, Launch, Slot};
use crate::plan::{Plan, Queue};
use crate::{Device, Result};

pub(crate) struct Runner {
    /// In the order of [`Queue`]. The caller's stream stands in for each until a plan uses it.
    queues: [Device; Queue::COUNT],
    compute: Stream,
    pub table: BindingTable,
}

impl Runner {
    pub fn new(device: &Device, stream: &Stream, table: BindingTable) -> Self {
        Self { queues: std::array::from_fn(|_| device.clone()), compute: stream.clone(), table }
    }

    pub fn prepare(&mut self, plan: &Plan, kernels: &KernelConfig) -> Result<Launches> {
        let ([compute, others @ ..], gpu) = (&mut self.queues, self.compute.gpu());
        for (device, &queue) in others.iter_mut().zip(&Queue::ALL[1..]) {
            if device.raw_stream() == compute.raw_stream() && plan.uses(queue) {
                *device = compute.fork(queue == Queue::Exchange)?;
            }
        }
        Launches::new(plan, kernels, (compute, gpu), self.table.decision.is_some())
    }

    pub fn guard(&self, launches: &Launches, bound: &Bound) -> Result<()> {
        let mut kernels = launches.lowered.guard.iter().zip(&launches.guard_functions);
        kernels.try_for_each(|kernel| self.launch(launches, kernel, false, bound))
    }

    pub fn execute(
        &self,
        plan: &Plan,
        launches: &Launches,
        bound: &Bound,
        mover: Mover,
    ) -> Result<()> {
        let [compute, others @ ..] = &self.queues;
        let others = others.iter().zip(&Queue::ALL[1..]).filter(|(_, queue)| plan.uses(**queue));
        let others: Vec<&Device> = others.map(|(other, _)| other).collect();
        others.iter().try_for_each(|other| other.follow(compute))?;
        let issued = self.issue(plan, launches, bound, mover);
        // After an error too: an allocator knows only the caller's stream, and would hand out memory
        // that the others still use.
        others.iter().map(|other| compute.follow(other)).fold(issued, Result::and)
    }

    fn issue(&self, plan: &Plan, launches: &Launches, bound: &Bound, mover: Mover) -> Result<()> {
        let (compute, mut events) = (&self.queues[Queue::Compute as usize], HashMap::new());
        let kernels = launches.lowered.launches.iter().zip(&launches.functions);
        let mut kernels = kernels.zip(&launches.dependent).peekable();
        for (index, op) in plan.ops.iter().enumerate() {
            let (queue, name) = (&self.queues[op.queue() as usize], op.work.name());
            op.waits.iter().try_for_each(|wait| queue.wait_for(events.get(wait)))?;
            let lag = compute.lag.filter(|&(late, _)| late == op.queue());
            queue.stream().zip(lag).map_or(Ok(()), |(stream, (_, time))| stream.pause(time))?;
            // A launch that stands for several operations is issued with the last of them.
            let due = kernels.next_if(|((launch, _), _)| launch.ops.end == index + 1);
            if let Some((kernel @ (launch, _), &dependent)) = due {
                let detail = || Some(launch.variant.to_string());
                let issue = || self.launch(launches, kernel, dependent, bound);
                compute.traced((queue, op.queue()), name, detail, issue)?;
            } else if !op.is_kernel() {
                compute.traced((queue, op.queue()), name, || None, || mover(queue, &op.work))?;
            }
            if launches.awaited[index] {
                events.extend(queue.record_event()?.map(|event| (index, event)));
            }
        }
        Ok(())
    }

    fn launch(
        &self,
        launches: &Launches,
        (launch, &function): (&Launch, &Function),
        dependent: bool,
        bound: &Bound,
    ) -> Result<()> {
        let Bound { bindings, workspace, verdict, .. } = bound;
        let (pointers, options) = self.table.pointers();
        let parameters = (launch.parameters)(&Addresses {
            bindings: pointers,
            options,
            scratch: workspace[Arena::Scratch as usize].address(),
            tables: launches.address_of(0),
            counters: launches.address_of(launches.lowered.counters),
            spare: launches.address_of(launches.lowered.spare),
            verdict: verdict.map_or(Ok(0), |verdict| verdict.address_of(&(0..4)))?,
            slot: &|slot| match slot {
                Slot::Workspace(arena, _) => Ok(workspace[arena as usize].address()),
                Slot::Tensor(tensor, role) => Ok(bindings.get(tensor, role)?.address()),
            },
            tensor_map: &|at, sizes, strides| self.compute.gpu().tensor_map(at, sizes, strides),
        })?;
        let grid = Grid { blocks: launch.blocks, threads: launch.variant.threads };
        // SAFETY: the kernel's source asserts the layouts of its parameters. A plan stays within its
        // workspace and within the shapes that it was made for, and the bound tensors were checked
        // against those. Memory is freed only when the GPU is idle, or in stream order.
        unsafe { self.compute.launch(function, grid, dependent, &parameters) }
    }
}
