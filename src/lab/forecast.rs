//! What a layout will cost each rank, read off its real plans before anything is allocated.

use rayon::prelude::*;
use serde::Serialize;

use super::{Entry, Model};
use crate::plan::{self, Message, Plan, Request, Schedule, TensorSpec, Work};
use crate::{DType, Error, Layout, Options, QkClip, Result, Route, Settings};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Totals {
    pub rank: usize,
    pub stage: usize,
    /// The matrices that it iterates.
    pub matrices: usize,
    /// The operations in their products, counting half of a symmetric one.
    pub flops: f64,
    pub exchanges: usize,
    pub sent_bytes: usize,
    pub received_bytes: usize,
    pub weight_bytes: usize,
    pub state_bytes: usize,
    /// Scratch and exchange buffers. A GPU's launch tables come on top.
    pub workspace_bytes: usize,
}

/// A model under a layout.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub model: &'a Model,
    pub layout: &'a Layout,
    /// For each group.
    pub options: &'a [Options],
    pub settings: &'a Settings,
}

impl Setup<'_> {
    /// For every rank, in a step where every tensor has a gradient.
    pub fn totals(&self) -> Result<Vec<Totals>> {
        let size = self.layout.stage_size();
        let stages = self.for_each_stage(None, |stage, schedule, tensors| {
            let of_rank = |rank: usize| {
                let mut totals =
                    Totals { rank: stage * size + rank, stage, ..Totals::of(&schedule.plan(rank)) };
                for (entry, spec) in tensors {
                    let elements: usize =
                        spec.sharding.block(&entry.shape, rank)?.shape().iter().product();
                    totals.weight_bytes += elements * entry.dtype.bytes();
                    totals.state_bytes += elements * state_bytes(entry, &self.options[entry.group]);
                }
                Ok(totals)
            };
            (0..size).into_par_iter().map(of_rank).collect::<Result<Vec<_>>>()
        })?;
        Ok(stages.concat())
    }

    /// Runs the checker on every rank's plan.
    pub fn check(&self, clip: Option<&QkClip>) -> Result<()> {
        let plans = |schedule: &Schedule| {
            (0..self.layout.stage_size()).map(|rank| schedule.plan(rank)).collect::<Vec<_>>()
        };
        self.for_each_stage(clip, |_, schedule, _| plan::check(&plans(schedule))).map(drop)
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
                let Options { scale, ref iteration, .. } = self.options[entry.group];
                let Entry { name, shape, route, .. } = entry.clone();
                TensorSpec {
                    name,
                    shape,
                    route,
                    sharding: placed.sharding.clone(),
                    scale,
                    iteration: iteration.clone(),
                }
            });
            let tensors: Vec<TensorSpec> = specs.collect();
            let find = |name: &str| {
                tensors
                    .iter()
                    .position(|spec| spec.name == name)
                    .map(|at| (at, tensors[at].shape.as_slice()))
            };
            let layers = clip
                .iter()
                .flat_map(|clip| &clip.layers)
                .filter(|layer| find(&layer.query.tensor).is_some());
            let clip = &QkClip::new(layers.cloned().collect()).head_rows(find)?;
            let (present, world_size) = (&vec![true; tensors.len()], self.layout.stage_size());
            let schedule = Schedule::new(Request {
                tensors: &tensors,
                present,
                clip,
                settings: self.settings,
                world_size,
            })?;
            work(stage, &schedule, &own.map(|(entry, _)| entry).zip(&tensors).collect::<Vec<_>>())
        };
        (0..self.layout.stages()).map(of_stage).collect()
    }
}

/// For each element.
fn state_bytes(entry: &Entry, options: &Options) -> usize {
    let moments = if entry.route == Route::AdamW { 8 } else { options.momentum_type.bytes() };
    moments + if options.master_weights && entry.dtype != DType::F32 { 4 } else { 0 }
}

impl Totals {
    fn of(plan: &Plan) -> Self {
        let mut totals = Self { workspace_bytes: plan.workspace_bytes, ..Self::default() };
        let bytes = |messages: &[Message]| {
            messages.iter().map(|message| message.bytes.len()).sum::<usize>()
        };
        for op in &plan.ops {
            match &op.work {
                Work::Norms(norms) => totals.matrices += norms.matrices,
                Work::Product(product) => {
                    let shape = product.shape();
                    let terms: f64 = [shape.batch, shape.rows, shape.columns, shape.depth]
                        .map(|n| n as f64)
                        .iter()
                        .product();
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
pub fn host_bytes(model: &Model, ranks: &[Totals], on_cpu: bool) -> usize {
    let of_rank = |rank: &Totals| {
        let held = rank.weight_bytes + rank.state_bytes;
        // The CPU backend widens a batch to f32 as it works on it.
        held + if on_cpu { held + rank.weight_bytes + 3 * rank.workspace_bytes } else { 0 }
    };
    let largest = model.tensors.iter().map(Entry::elements).max().unwrap_or(0);
    ranks.iter().map(of_rank).sum::<usize>()
        + 20 * model.parameters()
        + (24 + 4 * ranks.len()) * largest
}

/// The host memory that is free or can be freed, within any container's limit. `None` off Linux.
pub fn available_host_bytes() -> Option<usize> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let machine = line.split_whitespace().next()?.parse::<usize>().ok()? << 10;
    let container = std::fs::read_to_string("/sys/fs/cgroup/memory.max")
        .ok()
        .and_then(|text| text.trim().parse().ok());
    Some(machine.min(container.unwrap_or(usize::MAX)))
}

/// Refuses a run before the system would kill it.
pub fn require_host_bytes(bytes: usize, advice: &str) -> Result<()> {
    match available_host_bytes().filter(|&available| available < bytes) {
        None => Ok(()),
        Some(available) => {
            let detail = format!(" by forecast, {} MiB available{advice}", available >> 20);
            Err(Error::OutOfMemory { place: "host".into(), bytes, detail })
        }
    }
}
