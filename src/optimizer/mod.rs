//! The optimizer.

mod bind;
mod build;
mod capturable;
mod fetched;
mod fingerprint;
mod function;
mod grad_norm;
mod group;
mod offload;
mod orthogonalizer;
mod parameters;
mod programs;
mod rank;
mod saving;
mod snapshot;
mod step;
mod trial;

use std::collections::BTreeMap;

pub use build::Builder;
pub use group::Group;
pub use orthogonalizer::Orthogonalizer;
use rank::Rank;
pub use snapshot::Snapshot;
pub use step::Outcome;
pub use trial::try_kernels;

use crate::plan::TensorSpec;
use crate::transport::ProcessGroup;
use crate::{Error, Ledger, Memory, Options, Result, Route, State, Tensor};

/// Muon for matrices and AdamW for the rest, on one rank or as one of many.
///
/// It works in place on the caller's memory and stream, and never changes a gradient.
pub struct Optimizer {
    rank: Rank,
    world: ProcessGroup,
    guard_group: Option<ProcessGroup>,
    /// Set when a step stops part-way. Every later one then fails, until a load or a restore.
    broken: Option<Error>,
    /// Whether its weights owe anything to kernels that round otherwise on purpose.
    inexact: bool,
    grad_norm: Option<f64>,
    function: Option<Box<function::Function>>,
    /// By address, the workspace and tables that CUDA graphs use. A later plan must not free them.
    captured: BTreeMap<u64, Memory>,
}

impl Optimizer {
    /// Each group's options.
    pub fn options(&self) -> &[Options] {
        &self.rank.table.options
    }

    /// Changes a group's options from the next step on, as a schedule does. Only a new iteration, scale
    /// or rule is planned again. The options that decide which state there is cannot change.
    pub fn set_options(&mut self, group: usize, options: Options) -> Result<()> {
        options.validate()?;
        let Rank { table, programs, .. } = &mut self.rank;
        let count = table.options.len();
        let unknown = || Error::option("group", format!("{group} is not one of the {count}"));
        let old = table.options.get_mut(group).ok_or_else(unknown)?;
        programs.engine.kernels.sources.require_options(&options)?;
        options.require_state_of(old)?;
        if !TensorSpec::plan_alike(old, &options) {
            programs.forget();
            let start = |group| table.groups.partition_point(|&other| other < group);
            for spec in &mut table.specs[start(group)..start(group + 1)] {
                *spec = spec.with_options(&options);
            }
        }
        *old = options;
        Ok(())
    }

    /// Allocates the state that [`Builder::defer_state`] left out, if it is still missing. Master
    /// copies take the weights as they are now. This concerns this rank alone.
    pub fn allocate_state(&mut self) -> Result<()> {
        self.rank.allocate_state()
    }

    /// A parameter's state. It exists from the start, unless it was deferred.
    pub fn state(&self, name: &str) -> Option<&State> {
        self.rank.table.find(name).and_then(|tensor| self.rank.store.states.get(tensor))
    }

    /// Sets a parameter's step count, for a caller that writes its state.
    pub fn set_steps(&mut self, name: &str, steps: u64) -> Result<()> {
        crate::error::require("steps", steps, steps < 1 << 63, "below 2^63")?;
        self.allocate_state()?;
        let tensor = self.rank.table.require(name)?;
        self.rank.store.states[tensor].steps = steps;
        self.rank.decider.iter().try_for_each(|decider| decider.set_steps(tensor, steps))
    }

    /// Says where parameters' weights now are, once the caller has moved them. Each keeps its device,
    /// type, shape and state. This concerns this rank alone.
    pub fn move_weights(&mut self, moved: &[(&str, Tensor)]) -> Result<()> {
        self.rank.table.move_weights(moved, &self.rank.programs.engine.device)
    }

    /// The global norm of the last step's gradients before they were clipped, if any group has a
    /// [`max_grad_norm`](Options::max_grad_norm). It is the same on every rank and under every layout.
    /// A skipped step has one too, which may be infinite or NaN.
    pub fn grad_norm(&self) -> Option<f64> {
        self.grad_norm
    }

    /// Where a parameter went.
    pub fn route(&self, name: &str) -> Option<&Route> {
        self.rank.table.find(name).map(|tensor| &self.rank.table.specs[tensor].route)
    }

    /// The product kernels of the last step, or before any, of a step with every gradient.
    pub fn product_kernels(&self) -> Vec<String> {
        self.rank.programs.product_kernels()
    }

    /// The memory that it holds on this rank.
    pub fn ledger(&self) -> Ledger {
        let mut ledger = self.rank.programs.ledger();
        ledger.table_bytes +=
            self.world.bytes() + self.guard_group.as_ref().map_or(0, ProcessGroup::bytes);
        ledger.table_bytes += self.rank.decider.as_ref().map_or(0, |decider| decider.bytes());
        ledger.staging_bytes += self.fetched_bytes();
        ledger.with_state(self.rank.store.banks.each_ref().map(Memory::len))
    }

    /// Lets a test plant a fault in the plan of a step with every gradient.
    #[cfg(test)]
    pub(crate) fn plan_mut(&mut self) -> &mut crate::plan::Plan {
        self.rank.programs.selected_plan()
    }
}
