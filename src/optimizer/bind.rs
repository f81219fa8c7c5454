//! The first phase of a step: checks its arguments, selects its program and binds the slots.

use super::fetched::Fetched;
use super::parameters::{Gradient, ParameterTable};
use super::rank::Rank;
use crate::backend::Bindings;
use crate::memory::Store;
use crate::op::{Role, StepOptions, StepScalars};
use crate::plan::Bank;
use crate::transport::ProcessGroup;
use crate::{Error, Result, Settings, Tensor};

impl Rank {
    /// Returns each tensor's gradient. `logits` has each layer's number of them, if the step has any.
    pub fn check<'a>(
        &mut self,
        gradients: &[Gradient<'a>],
        logits: Option<Vec<usize>>,
        world: &ProcessGroup,
    ) -> Result<Vec<Gradient<'a>>> {
        self.allocate_state()?;
        let gradients = self.table.gradients(gradients, &self.programs.engine.device)?;
        if let Some(given) = &logits {
            let refuse = |reason: &str| Error::option("logits", reason);
            let heads =
                self.query_heads().ok_or(refuse("the optimizer was built without QK-clip"))?;
            if *given != heads {
                let reason = format!(
                    "the layers have {heads:?} query heads, but {given:?} logits were given"
                );
                return Err(refuse(&reason));
            }
        }
        self.fetched.free_leaving(&self.fetched.tensors())?;
        // Kernels that release 0.1 exported do not follow the weights themselves.
        if self.settings.follow_weights && !self.programs.engine.kernels.sources.has("masters") {
            self.write_back_all().and_then(|()| self.follow_weights())?;
        }
        let regular: Vec<_> = gradients.iter().map(|it| it.map(Tensor::is_regular)).collect();
        match self.select(&regular, logits.is_some(), world) {
            // The ring needs less.
            Err(Error::OutOfMemory { .. }) if self.fetched.bytes() > 0 => {
                self.write_back_all()?;
                self.select(&regular, logits.is_some(), world)?;
            }
            selected => selected?,
        }
        Ok(gradients)
    }

    /// Of each layer that QK-clip has.
    pub fn query_heads(&self) -> Option<Vec<usize>> {
        Some(self.clip.as_ref()?.layers.iter().map(|it| it.heads.query_heads()).collect())
    }
}

/// Of a step with these gradients, one for each tensor. It has no clip factors yet.
pub(super) fn bindings<'a>(
    (table, settings): (&'a ParameterTable, &Settings),
    (store, fetched): (&'a Store, &'a Fetched),
    gradients: &[Gradient<'a>],
) -> Bindings<'a> {
    let mut bindings = Bindings::with_capacity(gradients.len());
    bindings.pinned = Some(&store.banks[Bank::Pinned as usize]);
    for (tensor, gradient) in gradients.iter().enumerate() {
        let state = &store.states[tensor];
        // Kernels find offloaded state in the staging ring, unless it was fetched.
        let resident = state.all.iter().filter(|(_, buffer)| !buffer.memory().is_pinned());
        let buffers = resident.map(|(declared, buffer)| (declared.role, buffer));
        let buffers = buffers.chain(fetched.buffers(tensor).iter().map(|(role, it)| (*role, it)));
        let buffers = buffers.chain([(Role::Weight, &table.weights[tensor])]);
        let (spec, options) = (&table.specs[tensor], table.options_of(tensor));
        let scalars = (spec.rule.scalars)(options, state.steps + 1);
        let scalars = StepScalars { follow_weights: settings.follow_weights.into(), ..scalars };
        bindings.push(buffers.chain(gradient.map(|it| (Role::Gradient, it))), scalars);
        let stage = spec.stages.iter().find_map(|it| it.scalars).map_or([0.0; 2], |it| it(options));
        let own = StepOptions { stage, ..StepOptions::new(options, &spec.name, state.steps + 1) };
        let block = table.blocks[tensor].as_ref().map(|block| (block, &spec.shape[..]));
        bindings.describe(own, block);
    }
    bindings
}
