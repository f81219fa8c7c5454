//! From a plan's operations to kernel launches, and the lists that they read. This needs a
//! card's description and no GPU, so a forecast can do it too.

use super::nvrtc::Nvrtc;
use super::table::BindingTable;
use crate::backend::config::KernelConfig;
use crate::device::driver::{self, Gpu};
use crate::op::{Launch, Tables, Work};
use crate::plan::{Op, Plan, Queue};
use crate::product::{self, Architecture, Choice, DeviceInfo, EXCHANGE_MULTIPROCESSORS, Products};
use crate::{Error, ProductKernel, Result};

pub(crate) fn device_info(gpu: &Gpu) -> DeviceInfo {
    DeviceInfo { capability: gpu.capability, multiprocessors: gpu.multiprocessors }
}

/// Whether a kernel may have over 4 KiB of parameters, as a mixed launch does. That needs CUDA 12.1,
/// which a forecast assumes on a host with no CUDA.
fn takes_large_parameters() -> bool {
    let version = driver::version().and_then(|driver| Ok(driver.min(Nvrtc::get()?.version)));
    !version.is_ok_and(|version| version < (12, 1))
}

pub(crate) struct Lowering<'a> {
    device: DeviceInfo,
    kernels: &'a KernelConfig,
    architectures: Vec<Box<dyn Architecture>>,
    has_passes: bool,
    has_strips: bool,
}

pub(crate) struct Lowered {
    /// What runs before the ranks agree.
    pub guard: Vec<Launch>,
    /// In the plan's order. An operation that is not a kernel has none.
    pub launches: Vec<Launch>,
    /// The tables: items and tiles, then the counters, then any spare bytes.
    pub(super) words: Vec<u64>,
    /// The words where those two start.
    pub(super) counters: usize,
    pub(super) spare: usize,
}

impl Lowered {
    pub fn all(&self) -> impl Iterator<Item = &Launch> {
        self.guard.iter().chain(&self.launches)
    }
}

impl<'a> Lowering<'a> {
    pub fn new(device: DeviceInfo, kernels: &'a KernelConfig) -> Self {
        Self {
            device,
            kernels,
            architectures: product::architectures(),
            has_passes: kernels.sources.has_passes(),
            has_strips: kernels.sources.has_strips(),
        }
    }

    pub fn lower(&self, plan: &Plan) -> Result<Lowered> {
        let spared = if plan.uses(Queue::Exchange) { EXCHANGE_MULTIPROCESSORS } else { 0 };
        let multiprocessors = self.device.multiprocessors.saturating_sub(spared).max(1);
        let device = DeviceInfo { multiprocessors, ..self.device };
        let (mut tables, mut launches, mut next) = (Tables::default(), Vec::new(), 0);
        let guard = plan.first_pass().filter_map(|it| it.launch(&mut tables, 0..0)).collect();

        // Each turn takes one operation, or a batch's products with those before them that they may
        // stand for: its own normalisation, or other batches' passes.
        while let Some(Op { work, overlaps, .. }) = plan.ops.get(next) {
            let passes = plan.ops[next..].iter().take_while(|op| op.overlaps);
            let passes: Vec<&Work> = passes.map(|op| &op.work).collect();
            let normalise =
                if let (Work::Normalise(it), false) = (work, overlaps) { Some(it) } else { None };
            let first = next + passes.len() + usize::from(normalise.is_some());
            let list = plan.products_from(first);
            let (mut end, mut products) = ((first + list.len()).max(next + 1), Vec::new());
            if let Some(product) = list.first() {
                let choice = self.kernels.choice(product.batch_shape());
                let extra_shared_bytes = self.kernels.launch_file.extra_shared_bytes;
                let passes = if self.has_passes { passes.as_slice() } else { &[] };
                let batch = Products {
                    list: &list,
                    first,
                    normalise,
                    passes,
                    choice,
                    device,
                    extra_shared_bytes,
                    has_strips: self.has_strips,
                };
                products = match self.mixed_launch(plan, batch, &mut tables)? {
                    Some(mixed) => vec![mixed],
                    None => self.architecture(&batch)?.launches(&batch, &mut tables)?,
                };
                end = products.last().map_or(end, |launch| launch.ops.end);
            }
            for op in next..products.first().map_or(end, |launch| launch.ops.start) {
                launches.extend(plan.ops[op].work.launch(&mut tables, op..op + 1));
            }
            launches.extend(products);
            next = end;
        }

        // On cache lines of their own, as they are polled.
        let counters = tables.words.len().next_multiple_of(16);
        let spare = (counters + tables.counters.max(1).div_ceil(2)).next_multiple_of(16);
        tables.words.resize(spare + self.kernels.launch_file.scratch_bytes.div_ceil(8), 0);
        Ok(Lowered { guard, launches, words: tables.words, counters, spare })
    }

    /// What an engine would hold for one plan, with this many tensors and clip factors.
    pub fn table_bytes(&self, plan: &Plan, tensors: usize, clip_factors: usize) -> Result<usize> {
        Ok(size_of_val(&*self.lower(plan)?.words) + BindingTable::lay_out(tensors, clip_factors).1)
    }

    /// One launch for this batch and the rest of its mix, if that pays. It ignores any tuning table, whose
    /// choices were timed for batches that run alone.
    fn mixed_launch(
        &self,
        plan: &Plan,
        batch: Products,
        tables: &mut Tables,
    ) -> Result<Option<Launch>> {
        let (mix, usual) =
            (plan.mix_from(batch.first), Products { choice: Choice::default(), ..batch });
        if mix.len() < 2 || !takes_large_parameters() {
            return Ok(None);
        }
        let batches = mix.iter().map(|(first, list)| Products { list, first: *first, ..usual });
        Ok(self.architecture(&usual)?.mixed_launch(&Vec::from_iter(batches), tables))
    }

    fn architecture(&self, products: &Products) -> Result<&dyn Architecture> {
        let kernel = products.choice.kernel.unwrap_or(ProductKernel::Auto);
        let offering = self.architectures.iter().filter(|it| it.offers(kernel));
        let running = offering.clone().filter(|it| it.runs_on(self.device.capability));
        // A folder from an earlier release lacks some, and the default must not pass over its edits.
        let (own, others): (Vec<_>, Vec<_>) = running
            .partition(|it| kernel != ProductKernel::Auto || self.kernels.sources.has(it.source()));
        let found = own.into_iter().chain(others).find(|it| it.takes(products));
        found.map(Box::as_ref).ok_or_else(|| {
            let cards: Vec<&str> = offering.map(|it| it.needs()).collect();
            Error::option("product", format!("{kernel} needs {}", cards.join(" or ")))
        })
    }
}
