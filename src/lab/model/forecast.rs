//! What a layout will cost each rank, read off its real plans before anything is allocated.

use std::collections::HashMap;

use rayon::prelude::*;
use serde::Serialize;

use super::description::{Entry, Model};
use crate::inspect::*;
use crate::{Device, Layout, Ledger, Offload, Options, QkClip, Result, Settings};

/// One rank's work, traffic and memory in one step.
#[derive(Clone, Debug, Default, Serialize)]
pub struct RankForecast {
    pub rank: usize,
    pub stage: usize,
    /// The matrices that it iterates.
    pub matrices: usize,
    /// The floating-point operations of their products. A symmetric product counts half.
    pub flops: f64,
    pub exchanges: usize,
    pub sent_bytes: usize,
    pub received_bytes: usize,
    pub weight_bytes: usize,
    /// What `Optimizer::ledger` will return.
    pub ledger: Ledger,
}

/// A model under a layout.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub model: &'a Model,
    pub layout: &'a Layout,
    /// One for each parameter group.
    pub options: &'a [Options],
    pub settings: &'a Settings,
}

impl Setup<'_> {
    /// A forecast for every rank on the CPU, of a step where every tensor has a gradient.
    pub fn totals(&self) -> Result<Vec<RankForecast>> {
        self.totals_for_card(None, None)
    }

    /// The same on a device, which has launch tables if it is a GPU.
    pub fn totals_on(&self, device: &Device, clip: Option<&QkClip>) -> Result<Vec<RankForecast>> {
        self.totals_for_card(device.gpu().map(device_info), clip)
    }

    /// The same on a card that need not be here.
    pub fn totals_on_hopper(&self, multiprocessors: usize) -> Result<Vec<RankForecast>> {
        self.totals_for_card(Some(DeviceInfo { capability: (9, 0), multiprocessors }), None)
    }

    /// [`Self::totals_on_hopper`] for each mode of `Offload::ALL`.
    pub fn totals_by_offload(&self, multiprocessors: usize) -> Result<[Vec<RankForecast>; 3]> {
        let forecast = |offload| {
            let settings = &Settings { offload, ..self.settings.clone() };
            Setup { settings, ..*self }.totals_on_hopper(multiprocessors)
        };
        // `all` differs from `state` only if there are master weights.
        let (state, masters) = (forecast(Offload::State)?, self.options[0].master_weights);
        let all = if masters { forecast(Offload::All)? } else { state.clone() };
        Ok([forecast(Offload::None)?, state, all])
    }

    /// Refuses a run that would not fit in host memory.
    pub fn require_host_memory(&self, on_cpu: bool) -> Result<()> {
        require_host_bytes(host_bytes(self.model, &self.totals()?, on_cpu), "")
    }

    fn totals_for_card(
        &self,
        card: Option<DeviceInfo>,
        clip: Option<&QkClip>,
    ) -> Result<Vec<RankForecast>> {
        let (size, kernels) = (self.layout.stage_size(), KernelConfig::load(self.settings)?);
        let lowering = card.map(|card| Lowering::new(card, &kernels));
        let guard_group = (self.layout.stages() > 1).then(|| self.layout.world_size());
        let record_bytes: usize =
            guard_group.into_iter().chain([size]).map(ProcessGroup::bytes_for).sum();
        let stages = self.for_each_stage(clip, |stage, schedule, tensors| {
            let of_rank = |rank: usize| {
                let (plan, state) = (schedule.plan(rank), schedule.state_map(rank));
                let factors = schedule.request.clip.len();
                let tables =
                    lowering.iter().map(|it| it.table_bytes(&plan, tensors.len(), factors));
                let tables = tables.sum::<Result<usize>>()? + record_bytes;
                let ledger =
                    Ledger::of_workspace(plan.workspace_bytes, tables).with_state(state.bytes);
                let own = RankForecast::of(&plan);
                let mut totals = RankForecast { rank: stage * size + rank, stage, ledger, ..own };
                for (entry, spec) in tensors {
                    let elements: usize =
                        spec.sharding.block(&entry.shape, rank)?.shape().iter().product();
                    totals.weight_bytes += elements * entry.dtype.bytes();
                }
                Ok(totals)
            };
            (0..size).into_par_iter().map(of_rank).collect::<Result<Vec<_>>>()
        })?;
        Ok(stages.concat())
    }

    /// The batches that the ranks iterate.
    pub(crate) fn batches(&self) -> Result<Vec<BatchShape>> {
        let stages = self.for_each_stage(None, |_, schedule, _| {
            let ranks = (0..self.layout.stage_size()).into_par_iter();
            Ok(ranks.flat_map_iter(|rank| schedule.plan(rank).batches()).collect::<Vec<_>>())
        })?;
        Ok(stages.concat())
    }

    /// Runs the checker on every rank's plan.
    pub fn check(&self, clip: Option<&QkClip>) -> Result<()> {
        let ranks = || 0..self.layout.stage_size();
        let plans = |schedule: &Schedule| Vec::from_iter(ranks().map(|rank| schedule.plan(rank)));
        self.for_each_stage(clip, |_, schedule, _| check(&plans(schedule))).map(drop)
    }

    fn for_each_stage<T>(
        &self,
        clip: Option<&QkClip>,
        work: impl Fn(usize, &Schedule, &[(&Entry, &TensorSpec)]) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.settings.validate()?;
        self.options.iter().try_for_each(Options::validate)?;
        let placed = self.model.place(self.layout)?;
        let of_stage = |stage: usize| {
            let own =
                self.model.tensors.iter().zip(&placed).filter(|(_, placed)| placed.stage == stage);
            let specs = own.clone().map(|(entry, placed)| {
                let Entry { name, shape, dtype, route, group, .. } = entry;
                let (sharding, options) = (placed.sharding.clone(), &self.options[*group]);
                TensorSpec::new(name, shape, *dtype, route.clone(), sharding, options)
            });
            let tensors: Vec<TensorSpec> = specs.collect();
            let named = tensors.iter().enumerate().map(|(at, it)| (&*it.name, (at, &*it.shape)));
            let named: HashMap<_, _> = named.collect();
            let find = |name: &str| named.get(name).copied();
            let layers = clip.iter().flat_map(|clip| &clip.layers);
            let layers = layers.filter(|layer| find(&layer.query.tensor).is_some());
            let clip = &QkClip::new(layers.cloned().collect()).head_rows(find)?;
            let (present, world_size) = (&vec![true; tensors.len()], self.layout.stage_size());
            let (tensors, settings) = (&tensors, self.settings);
            let schedule = Schedule::new(Request {
                tensors,
                present,
                irregular: &[],
                clip,
                settings,
                world_size,
            })?;
            work(stage, &schedule, &own.map(|(entry, _)| entry).zip(tensors).collect::<Vec<_>>())
        };
        (0..self.layout.stages()).map(of_stage).collect()
    }
}

impl RankForecast {
    pub(crate) fn of(plan: &Plan) -> Self {
        let mut totals = Self::default();
        let bytes = |all: &[Message]| all.iter().map(|message| message.bytes.len()).sum::<usize>();
        for op in &plan.ops {
            match &op.work {
                Work::Norms(norms) => totals.matrices += norms.matrices,
                Work::Product(product) => {
                    let shape = product.shape();
                    let sizes = [shape.batch, shape.rows, shape.columns, shape.depth];
                    let terms: f64 = sizes.iter().map(|&size| size as f64).product();
                    totals.flops += if shape.symmetric { terms } else { 2.0 * terms };
                }
                Work::Exchange(exchange) => {
                    totals.exchanges += 1;
                    totals.sent_bytes += bytes(&exchange.sends);
                    totals.received_bytes += bytes(&exchange.receives);
                }
                _ => {}
            }
        }
        totals
    }
}

/// The host memory that a run needs at its peak, roughly: every rank's tensors and the copies that
/// are read back, and the whole tensors that they are compared with or assembled into.
pub fn host_bytes(model: &Model, ranks: &[RankForecast], on_cpu: bool) -> usize {
    let of_rank = |rank: &RankForecast| {
        let held = rank.weight_bytes + rank.ledger.state_bytes + rank.ledger.pinned_bytes;
        // The CPU backend widens a batch to f32 as it works on it.
        let on_cpu_bytes = held + rank.weight_bytes + 3 * rank.ledger.workspace_bytes();
        held + if on_cpu { on_cpu_bytes } else { rank.ledger.pinned_bytes }
    };
    let largest = model.tensors.iter().map(Entry::elements).max().unwrap_or(0);
    let whole_tensors = 20 * model.parameters() + (24 + 4 * ranks.len()) * largest;
    ranks.iter().map(of_rank).sum::<usize>() + whole_tensors
}

/// Refuses a run before the system would kill it.
pub fn require_host_bytes(bytes: usize, advice: &str) -> Result<()> {
    host::require_bytes(HOST, bytes, &format!(" (by forecast){advice}"))
}
