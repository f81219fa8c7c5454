//! Builds an optimizer: checks, reserves all memory, plans, and has the ranks compare notes.

use std::sync::Arc;

use super::programs::Programs;
use super::roster::Roster;
use super::{Group, Optimizer, Rank, claims};
use crate::backend::{Arithmetic, Bindings, Engine};
use crate::kernel::Kit;
use crate::memory::Store;
use crate::plan::{Move, Op, Plan, Role, Work, spans};
use crate::transport::{Team, Transport};
use crate::{Device, QkClip, Result, Settings};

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
                    &rank.programs.kit().sources,
                ),
            };
            Ok((rank, claim))
        });
        let built = team.agree_on(built, |(_, claim)| claim.clone());
        let built =
            built.and_then(|(mut rank, _)| rank.programs.prepare_exchanges(&team).map(|()| rank));
        let rank = match &guard_group {
            Some(group) => group.together(built),
            None => built,
        }?;
        Ok(Optimizer { inexact: rank.settings.inexact, rank, team, guard_group, broken: None })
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
            Kit::load(&settings)?,
            roster.specs.len(),
            head_rows.len(),
        )?);
        // Planning checks the routes, so it comes before the state is allocated.
        let store = Store::new(device, &[], &[], settings.offload)?;
        let mut rank = Self { roster, store, settings, clip, head_rows, programs };
        rank.plan_again(team)?;
        let Roster { specs, weights, .. } = &rank.roster;
        rank.store = Store::new(device, specs, weights, rank.settings.offload)?;
        rank.fill_masters().map(|()| rank)
    }

    /// Widens the weights into their master copies. A kernel can write pinned memory where it lies,
    /// so this needs no staging.
    pub(super) fn fill_masters(&self) -> Result<()> {
        let (device, mut bindings) = (self.programs.device(), Bindings::default());
        let mut moves = Vec::new();
        for (weight, state) in self.roster.weights.iter().zip(&self.store.states) {
            let Some(master) = &state.master else { continue };
            moves.extend(spans(bindings.tensors.len(), 0..weight.len()).map(|span| Move {
                source: span.place(Role::Weight),
                target: span.place(Role::Master),
                count: span.elements.len(),
            }));
            bindings.tensors.push([Some(weight), None, Some(master), None, None]);
        }
        if moves.is_empty() {
            return Ok(());
        }
        let mut engine =
            Engine::new(device, self.programs.kit().clone(), bindings.tensors.len(), 0)?;
        let ops = vec![Op { work: Work::Copy(moves), waits: Vec::new() }];
        let program = engine.prepare(Plan { ops, ..Plan::default() })?;
        engine.bind(&program, &bindings)?.execute(None)
    }
}
