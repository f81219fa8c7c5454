//! A plan made ready for a GPU: its kernels loaded, and their tables on the device.

use std::collections::BTreeSet;

use super::cache;
use super::lowering::{Lowered, Lowering, device_info};
use crate::backend::config::KernelConfig;
use crate::device::driver::{Function, Gpu};
use crate::op::Launch;
use crate::plan::{Plan, Queue};
use crate::{Device, Memory, Result};

pub(crate) struct Launches {
    /// Without its words, which are on the device.
    pub(super) lowered: Lowered,
    /// For each operation, whether another stream waits for it.
    pub(super) awaited: Vec<bool>,
    /// For each launch, whether it is a dependent launch, which may start while the kernel before
    /// it is still finishing.
    pub(super) dependent: Vec<bool>,
    /// The kernel of each of the guard's launches, and of each of the others.
    pub(super) guard_functions: Vec<Function>,
    pub(super) functions: Vec<Function>,
    pub tables: Memory,
}

impl Launches {
    /// Kernels read their scalars before they wait for the kernel before them. So the first must not
    /// start early if it `follows_verdict`, which writes those.
    pub fn new(
        plan: &Plan,
        kernels: &KernelConfig,
        (device, gpu): (&Device, &Gpu),
        follows_verdict: bool,
    ) -> Result<Self> {
        let mut lowered = Lowering::new(device_info(gpu), kernels).lower(plan)?;
        let mut awaited = vec![false; plan.ops.len()];
        plan.ops.iter().flat_map(|op| &op.waits).for_each(|&wait| awaited[wait] = true);
        // Blocks that start early would sit on the multiprocessors that are left for exchanges. Nor
        // does a kernel overtake an event, which is there for another stream's copy.
        let (exchanges, mut after_event) = (plan.uses(Queue::Exchange), follows_verdict);
        let is_dependent = |Launch { ops, .. }: &Launch| {
            let after_event = std::mem::replace(&mut after_event, awaited[ops.end - 1]);
            !exchanges && !after_event && plan.ops[ops.start].waits.is_empty()
        };
        let dependent = lowered.launches.iter().map(is_dependent).collect();

        let variants = lowered.all().map(|launch| launch.variant.clone()).collect();
        let loaded = cache::load(gpu, &kernels.sources, variants)?;
        let [guard_functions, functions] = [&lowered.guard, &lowered.launches]
            .map(|launches| launches.iter().map(|it| loaded[&it.variant]).collect());
        let words = std::mem::take(&mut lowered.words);
        let tables = device.allocate(size_of_val(words.as_slice()))?;
        device.write(&tables, 0, bytemuck::cast_slice(&words))?;
        Ok(Self { lowered, awaited, dependent, guard_functions, functions, tables })
    }

    pub(super) fn address_of(&self, word: usize) -> u64 {
        self.tables.address() + (word * size_of::<u64>()) as u64
    }

    pub fn table_bytes(&self) -> usize {
        self.tables.len()
    }

    pub fn product_kernels(&self) -> Vec<String> {
        let names = self.lowered.all().filter_map(|it| it.variant.product_kernel.clone());
        names.collect::<BTreeSet<_>>().into_iter().collect()
    }
}
