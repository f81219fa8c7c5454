//! The optimizer.

mod build;
mod claims;
mod group;
mod offload;
mod orthogonalizer;
mod programs;
pub(crate) mod rates;
mod roster;
mod saving;
mod snapshot;
mod step;

pub use build::Builder;
pub use group::Group;
pub use orthogonalizer::Orthogonalizer;
use programs::Programs;
use roster::Roster;
pub use snapshot::Snapshot;

use crate::memory::Store;
use crate::model::HeadRows;
use crate::plan::Bank;
use crate::transport::Team;
use crate::{Device, Error, Ledger, Options, QkClip, Result, Route, Settings, State, Tensor};

/// Muon for matrices and AdamW for the rest, on one rank or as one of many.
///
/// It works in place on the caller's memory and stream, and never changes a gradient.
pub struct Optimizer {
    rank: Rank,
    team: Team,
    guard_group: Option<Team>,
    /// Set when a step stops part-way. Every later one then fails, until a load or a restore.
    broken: Option<Error>,
    /// Whether its weights owe anything to kernels that round otherwise on purpose.
    inexact: bool,
}

/// Everything that one rank has by itself.
struct Rank {
    roster: Roster,
    store: Store,
    settings: Settings,
    clip: Option<QkClip>,
    head_rows: Vec<HeadRows>,
    programs: Programs<ProgramKey>,
}

/// Which tensors have a gradient, and whether logits were given.
type ProgramKey = (Vec<bool>, bool);

/// What became of a step. It is the same on every rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "the step may have been skipped"]
#[non_exhaustive]
pub enum Outcome {
    /// The step was issued.
    Stepped,
    /// The guard stopped the step, and nothing was written.
    Skipped {
        /// The first tensor whose gradient, or whose layer's logit, was not usable.
        tensor: String,
    },
}

impl Optimizer {
    /// Starts an optimizer whose weights are on this device, and whose work goes on its stream.
    pub fn builder(device: &Device) -> Builder {
        Builder {
            device: device.clone(),
            groups: Vec::new(),
            settings: Settings::default(),
            clip: None,
            transport: None,
            guard_group: None,
        }
    }

    /// Takes one step, with a gradient or `None` for each parameter in order. Gradients are f32,
    /// bf16 or f16, have any strides, and are already reduced across ranks. A tensor without one is
    /// left alone.
    ///
    /// On a GPU this waits for the guard, and returns once the rest is queued. If it refuses its
    /// arguments, on this rank or another, nothing has changed and it may be called again.
    pub fn step(&mut self, gradients: &[Option<&Tensor>]) -> Result<Outcome> {
        Self::step_together(&mut [(self, gradients, None)])
    }

    /// [`Self::step`], and then QK-clip. `logits` holds, for each layer of the [`QkClip`], the
    /// largest attention logit of each query head. They must be the same on every rank.
    pub fn step_and_clip(
        &mut self,
        gradients: &[Option<&Tensor>],
        logits: &[&[f32]],
    ) -> Result<Outcome> {
        Self::step_together(&mut [(self, gradients, Some(logits))])
    }

    /// Steps several optimizers, each with its gradients and any logits, as one: if one skips or
    /// refuses, all do. They may differ in their devices and their ranks, as when some tensors are
    /// sharded and others are each rank's own. Ranks must list the ones that they share in one order.
    pub fn step_together(parts: &mut [step::Part]) -> Result<Outcome> {
        let skipped = step::step_all(parts, &[], Ok(None))?;
        Ok(skipped.map_or(Outcome::Stepped, |tensor| Outcome::Skipped { tensor }))
    }

    /// Waits for the steps so far, and reports a rank that failed while they ran.
    pub fn synchronize(&self) -> Result<()> {
        self.rank.programs.device().synchronize()?;
        self.team.check().map_err(|error| step::stopped_part_way(&error))
    }

    /// Each group's options.
    pub fn options(&self) -> &[Options] {
        &self.rank.roster.options
    }

    /// Changes a group's options from the next step on, as a schedule does. Only a new iteration or
    /// scale is planned again. The types of state cannot change.
    pub fn set_options(&mut self, group: usize, options: Options) -> Result<()> {
        options.validate()?;
        let Rank { roster, programs, .. } = &mut self.rank;
        let count = roster.options.len();
        let old = roster
            .options
            .get_mut(group)
            .ok_or_else(|| Error::option("group", format!("{group} is not one of the {count}")))?;
        if (old.momentum_type, old.master_weights)
            != (options.momentum_type, options.master_weights)
        {
            return Err(Error::option(
                "momentum type and master weights",
                "they are fixed when the optimizer is built",
            ));
        }
        if (old.scale, &old.iteration) != (options.scale, &options.iteration) {
            programs.forget();
            for (spec, _) in
                roster.specs.iter_mut().zip(&roster.groups).filter(|&(_, &other)| other == group)
            {
                (spec.scale, spec.iteration) = (options.scale, options.iteration.clone());
            }
        }
        *old = options;
        Ok(())
    }

    /// A parameter's state. It exists from the start.
    pub fn state(&self, name: &str) -> Option<&State> {
        self.rank.roster.find(name).map(|tensor| &self.rank.store.states[tensor])
    }

    /// Sets a parameter's step count, for a caller that writes its state.
    pub fn set_steps(&mut self, name: &str, steps: u64) -> Result<()> {
        crate::options::require("steps", steps, steps < 1 << 63, "below 2^63")?;
        self.rank.store.states[self.rank.roster.require(name)?].steps = steps;
        Ok(())
    }

    /// Says where parameters' weights now are, once the caller has moved them. Each keeps its device,
    /// type, shape and state. This concerns this rank alone.
    pub fn move_weights(&mut self, moved: &[(&str, Tensor)]) -> Result<()> {
        self.rank.roster.move_weights(moved, self.rank.programs.device())
    }

    /// Where a parameter went.
    pub fn route(&self, name: &str) -> Option<&Route> {
        self.rank.roster.find(name).map(|tensor| &self.rank.roster.specs[tensor].route)
    }

    /// The product kernels of the last step, or before any, of a step with every gradient.
    pub fn product_kernels(&self) -> Vec<String> {
        self.rank.programs.product_kernels()
    }

    /// The memory that it holds on this rank.
    pub fn ledger(&self) -> Ledger {
        let mut ledger = self.rank.programs.ledger();
        ledger.table_bytes += self.team.bytes() + self.guard_group.as_ref().map_or(0, Team::bytes);
        ledger.with_state(Bank::ALL.map(|bank| self.rank.store.bank(bank).len()))
    }

    /// Lets a test plant a fault in the plan of a step with every gradient.
    #[cfg(test)]
    pub(crate) fn plan_mut(&mut self) -> &mut crate::plan::Plan {
        self.rank.programs.selected_plan()
    }
}
