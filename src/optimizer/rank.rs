//! Everything that one rank has by itself.

use bytemuck::Zeroable;

use super::Group;
use super::fetched::Fetched;
use super::parameters::ParameterTable;
use super::programs::Programs;
use crate::backend::{Bindings, ClipTables, Decider, Engine, KernelConfig};
use crate::memory::Store;
use crate::model::HeadRows;
use crate::op::{Arena, ClipRule, FollowWeights, Move, Role, Span, StepScalars, Work, spans};
use crate::plan::{Plan, Request, Schedule};
use crate::transport::ProcessGroup;
use crate::{Device, QkClip, Result, Settings};

pub(super) struct Rank {
    pub table: ParameterTable,
    pub store: Store,
    pub settings: Settings,
    pub clip: Option<QkClip>,
    pub head_rows: Vec<HeadRows>,
    pub programs: Programs<PlanKey>,
    pub fetched: Fetched,
    /// Only if steps are capturable.
    pub decider: Option<Decider>,
}

/// What can differ between two steps' plans, while the options stay.
#[derive(Clone, PartialEq)]
pub(super) struct PlanKey {
    present: Vec<bool>,
    irregular: Vec<usize>,
    fetched: Vec<usize>,
    early: Vec<usize>,
    has_qk_clip: bool,
}

impl Rank {
    pub fn new(
        device: &Device,
        groups: Vec<Group>,
        settings: Settings,
        clip: Option<QkClip>,
        world: &ProcessGroup,
    ) -> Result<Self> {
        settings.validate()?;
        let table = ParameterTable::new(groups, device, world.rank(), world.size())?;
        let find = |name: &str| table.find(name).map(|at| (at, table.specs[at].shape.as_slice()));
        let head_rows = clip.as_ref().map_or(Ok(Vec::new()), |clip| clip.head_rows(find))?;
        let (kernels, tensors) = (KernelConfig::load(&settings)?, table.specs.len());
        table.options.iter().try_for_each(|options| kernels.sources.require_options(options))?;
        let mut engine = Engine::new(device, kernels, tensors, head_rows.len())?;
        let decider = settings.capturable.then(|| {
            let clip = clip.as_ref().map(|clip| clip_tables(clip, &head_rows, &table));
            let counts = [world.size(), tensors, table.options.len()];
            Decider::new(&mut engine, counts, clip.unwrap_or_default())
        });
        let (decider, fetched) = (decider.transpose()?, Fetched::default());
        let programs = Programs::new(engine);
        // Planning checks the routes, so it comes before the state is allocated.
        let store = Store::new(device, (&[], &[]), table.rank, settings.offload, None)?;
        let mut rank = Self { table, store, settings, clip, head_rows, programs, fetched, decider };
        rank.plan_again(world).map(|()| rank)
    }

    pub fn has_state(&self) -> bool {
        self.store.states.len() == self.table.specs.len()
    }

    pub fn allocate_state(&mut self) -> Result<()> {
        if self.has_state() {
            return Ok(());
        }
        let (device, table) = (&self.programs.engine.device, &self.table);
        let store = Store::new(
            device,
            (&table.specs, &table.weights),
            table.rank,
            self.settings.offload,
            None,
        )?;
        let empty = std::mem::replace(&mut self.store, store);
        self.fill_masters().inspect_err(|_| self.store = empty)
    }

    /// For a step with these gradients, each of which is regular or not.
    pub fn select(
        &mut self,
        regular: &[Option<bool>],
        clipped: bool,
        world: &ProcessGroup,
    ) -> Result<()> {
        let present: Vec<bool> = regular.iter().map(Option::is_some).collect();
        let is_irregular = |&tensor: &usize| {
            regular[tensor] == Some(false) || !self.table.weights[tensor].is_regular()
        };
        let irregular = (0..regular.len()).filter(is_irregular).collect();
        let fetched = self.fetched.tensors();
        let early = fetched.iter().copied().filter(|it| self.fetched.early.contains(it)).collect();
        let key = PlanKey { present, irregular, fetched, early, has_qk_clip: clipped };
        let PlanKey { present, irregular, fetched, early, .. } = &key;
        let (tensors, settings, world_size) = (&self.table.specs, &self.settings, world.size());
        let clip = if clipped { self.head_rows.as_slice() } else { &[] };
        let request = Request { tensors, present, irregular, clip, settings, world_size };
        let plan = || Ok(Schedule::new(request)?.plan_with_fetched(world.rank(), fetched, early));
        self.programs.select(&key, plan)
    }

    /// Takes these tensors' fetched state back to the host, and frees it.
    pub fn write_back(&mut self, tensors: &[usize]) -> Result<()> {
        self.fetched.begin_write_back(tensors, &self.store)?;
        self.fetched.free_leaving(tensors)
    }

    /// Whatever writes to the pinned pool must do this first.
    pub fn write_back_all(&mut self) -> Result<()> {
        self.write_back(&self.fetched.tensors())
    }

    /// Once a step has been launched. If all its state was fetched, it had larger batches than the
    /// ring allows, and their scratch must not stay to add to the caller's peak.
    pub fn note_step(&mut self) {
        self.fetched.note_step(self.programs.selected().into_iter().flat_map(Plan::evicted));
        if self.store.map.is_all_in(&self.fetched.tensors()) {
            self.programs.engine.release(Arena::Scratch);
        }
    }

    /// For a step with every gradient.
    pub fn plan_again(&mut self, world: &ProcessGroup) -> Result<()> {
        self.select(&vec![Some(true); self.table.specs.len()], self.clip.is_some(), world)
    }

    /// Widens the weights into their master copies.
    pub fn fill_masters(&self) -> Result<()> {
        self.pass_over_masters(|spans| {
            let widen = |span: Span| {
                let [source, target] = [Role::Weight, Role::Master].map(|role| span.place(role));
                Move { source, target, count: span.elements.len() }
            };
            Work::Copy(spans.into_iter().map(widen).collect())
        })
    }

    /// The same, but only for the elements that are no longer their master copies rounded.
    pub fn follow_weights(&self) -> Result<()> {
        self.pass_over_masters(|all| Work::Masters(all.into_iter().map(FollowWeights).collect()))
    }

    /// A kernel can reach pinned memory where it lies, so this needs no staging.
    fn pass_over_masters(&self, work: impl FnOnce(Vec<Span>) -> Work) -> Result<()> {
        let (mut bindings, mut all) = (Bindings::default(), Vec::new());
        let pairs = self.table.weights.iter().zip(&self.store.states);
        let pairs = pairs.filter_map(|(weight, state)| Some((weight, state.master.as_ref()?)));
        for (tensor, (weight, master)) in pairs.clone().enumerate() {
            all.extend(spans(tensor, 0..weight.len()));
            let scalars = StepScalars { follow_weights: 1, ..Zeroable::zeroed() };
            bindings.push([(Role::Weight, weight), (Role::Master, master)].into_iter(), scalars);
        }
        if all.is_empty() {
            return Ok(());
        }
        let (device, kernels) =
            (&self.programs.engine.device, self.programs.engine.kernels.clone());
        let mut engine = Engine::new(device, kernels, pairs.count(), 0)?;
        let program = engine.prepare(Plan::of(work(all)))?;
        engine.bind(&program, bindings)?.execute(None)
    }
}

/// The layers' logits lie end to end.
fn clip_tables(clip: &QkClip, head_rows: &[HeadRows], table: &ParameterTable) -> ClipTables {
    let mut tables = ClipTables { threshold: clip.threshold, ..ClipTables::default() };
    let mut starts = Vec::new();
    for layer in &clip.layers {
        starts.push(tables.logit_tensors.len());
        let query = table.find(&layer.query.tensor).unwrap_or_default() as u32;
        tables.logit_tensors.extend(std::iter::repeat_n(query, layer.heads.query_heads()));
    }
    for HeadRows { layer, heads, rotary, .. } in head_rows {
        let (first, count) = (tables.logits.len() as u32, heads.len() as u32);
        tables.rules.push(ClipRule { first, count, is_whole: u32::from(*rotary) });
        tables.logits.extend(heads.iter().map(|head| (starts[*layer] + head) as u32));
    }
    tables
}
