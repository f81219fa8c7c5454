//! Everything that one rank has by itself.

use bytemuck::Zeroable;

use super::Group;
use super::parameters::ParameterTable;
use super::programs::Programs;
use crate::backend::{Bindings, Engine, KernelConfig};
use crate::memory::Store;
use crate::model::HeadRows;
use crate::op::{FollowWeights, Move, Role, Span, StepScalars, Work, spans};
use crate::plan::{Plan, Request, Schedule};
use crate::transport::ProcessGroup;
use crate::{Device, QkClip, Result, Settings};

pub(super) struct Rank {
    pub table: ParameterTable,
    pub store: Store,
    pub settings: Settings,
    pub clip: Option<QkClip>,
    pub head_rows: Vec<HeadRows>,
    /// By which tensors have a gradient, which are irregular, and whether the step clips.
    pub programs: Programs<(Vec<bool>, Vec<usize>, bool)>,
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
        let programs = Programs::new(Engine::new(device, kernels, tensors, head_rows.len())?);
        // Planning checks the routes, so it comes before the state is allocated.
        let store = Store::new(device, (&[], &[]), table.rank, settings.offload, None)?;
        let mut rank = Self { table, store, settings, clip, head_rows, programs };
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
        let key = (present, (0..regular.len()).filter(is_irregular).collect::<Vec<_>>(), clipped);
        let (tensors, settings, world_size) = (&self.table.specs, &self.settings, world.size());
        let clip = if clipped { self.head_rows.as_slice() } else { &[] };
        let request =
            Request { tensors, present: &key.0, irregular: &key.1, clip, settings, world_size };
        self.programs.select(&key, || Ok(Schedule::new(request)?.plan(world.rank())))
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
