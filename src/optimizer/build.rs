//! Builds an optimizer: checks, reserves all memory, plans, and has the ranks compare notes.

use std::sync::Arc;

use super::programs::Programs;
use super::roster::Roster;
use super::team::{Claim, Team};
use super::{Group, Optimizer, Rank, State, claims};
use crate::backend::{Arithmetic, Bindings, Engine, NO_BAD_TENSOR};
use crate::plan::{Move, Op, Place, Plan, Role, Slot, Work, spans};
use crate::transport::Transport;
use crate::{DType, Device, QkClip, Result, Route, Settings, Tensor};

/// The parts of an [`Optimizer`], from [`Optimizer::builder`].
#[must_use]
pub struct Builder {
    pub(super) device: Device,
    pub(super) groups: Vec<Group>,
    pub(super) settings: Settings,
    pub(super) clip: Option<QkClip>,
    pub(super) transport: Option<Arc<dyn Transport>>,
    pub(super) guard_group: Option<Arc<dyn Transport>>,
}

impl Builder {
    /// Adds a group of parameters.
    pub fn group(mut self, group: Group) -> Self {
        self.groups.push(group);
        self
    }

    /// Replaces the default settings.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Names the attention layers that [`Optimizer::step_and_clip`] clips.
    pub fn qk_clip(self, clip: QkClip) -> Self {
        Self { clip: Some(clip), ..self }
    }

    /// Makes this one of several ranks. All must build and step alike.
    pub fn transport(self, transport: Arc<dyn Transport>) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// Joins the ranks of several optimizers, such as pipeline stages, so that when one skips or
    /// refuses a step, all do.
    pub fn guard_group(self, transport: Arc<dyn Transport>) -> Self {
        Self { guard_group: Some(transport), ..self }
    }

    /// Reserves state and workspace and compiles the kernels. If one rank fails, or ranks differ in
    /// tensors, layout, options or tensor cores, every rank gets an error that says how.
    pub fn build(self) -> Result<Optimizer> {
        let Self { device, groups, settings, clip, transport, guard_group } = self;
        let team = Team::new(&device, transport)?;
        let guard_group =
            guard_group.map(|transport| Team::new(&device, Some(transport))).transpose()?;

        let built = Rank::new(&device, groups, settings, clip, &team).and_then(|rank| {
            let claim = match team.size() {
                1 => Vec::new(),
                _ => claims::at_start(
                    &rank.roster,
                    &rank.settings,
                    rank.clip.as_ref(),
                    &Arithmetic::of(&device)?,
                ),
            };
            Ok((rank, claim))
        });
        let agreed =
            team.agree(built.as_ref().map(|(_, claim)| claim as &dyn Claim), NO_BAD_TENSOR, |_| {
                Ok(())
            });
        let built = agreed.and(built);
        if let Some(group) = &guard_group {
            let nothing: &dyn Claim = &Vec::new();
            group.agree(built.as_ref().map(|_| nothing), NO_BAD_TENSOR, |_| Ok(()))?;
        }
        Ok(Optimizer { rank: built?.0, team, guard_group, broken: None })
    }
}

impl Rank {
    fn new(
        device: &Device,
        groups: Vec<Group>,
        settings: Settings,
        clip: Option<QkClip>,
        team: &Team,
    ) -> Result<Self> {
        settings.validate()?;
        let roster = Roster::new(groups, device, team.rank(), team.size())?;
        let find = |name: &str| {
            roster.find(name).map(|tensor| (tensor, roster.specs[tensor].shape.as_slice()))
        };
        let head_rows = clip.as_ref().map_or(Ok(Vec::new()), |clip| clip.head_rows(find))?;
        let programs = Programs::new(Engine::new(
            device,
            settings.product,
            roster.specs.len(),
            head_rows.len(),
        )?);
        let mut rank = Self { roster, states: Vec::new(), settings, clip, head_rows, programs };

        rank.select_program(&(vec![true; rank.roster.specs.len()], rank.clip.is_some()), team)?;
        for (tensor, weight) in rank.roster.weights.iter().enumerate() {
            let (options, zeros) = (rank.roster.options_of(tensor), |dtype| {
                Tensor::zeros(device, dtype, weight.shape())
            });
            let adamw = rank.roster.specs[tensor].route == Route::AdamW;
            let has_master = options.master_weights && weight.dtype() != DType::F32;
            rank.states.push(State {
                momentum: zeros(if adamw { DType::F32 } else { options.momentum_type })?,
                variance: adamw.then(|| zeros(DType::F32)).transpose()?,
                master: has_master.then(|| zeros(DType::F32)).transpose()?,
                steps: 0,
            });
        }
        rank.fill_masters(device).map(|()| rank)
    }

    /// Widens the weights into their master copies.
    fn fill_masters(&self, device: &Device) -> Result<()> {
        let mut bindings = Bindings::default();
        let mut moves = Vec::new();
        for (weight, state) in self.roster.weights.iter().zip(&self.states) {
            let Some(master) = &state.master else { continue };
            moves.extend(spans(bindings.tensors.len(), 0..weight.len()).map(|span| {
                let place =
                    |role| Place::consecutive(Slot::Tensor(span.tensor, role), span.elements.start);
                Move {
                    source: place(Role::Weight),
                    target: place(Role::Master),
                    count: span.elements.len(),
                }
            }));
            bindings.tensors.push([Some(weight), None, Some(master), None, None]);
        }
        if moves.is_empty() {
            return Ok(());
        }
        let mut engine = Engine::new(device, self.settings.product, bindings.tensors.len(), 0)?;
        let ops = vec![Op { work: Work::Copy(moves), waits: Vec::new() }];
        let program = engine.prepare(Plan { ops, ..Plan::default() })?;
        engine.bind(&program, &bindings)?.execute(None)
    }
}
