//! An engine with the programs that it ran most recently.

use crate::backend::{Bindings, Engine, Program, Run};
use crate::op::Arena;
use crate::plan::Plan;
use crate::transport::ProcessGroup;
use crate::{Error, Ledger, Result};

/// Enough for a few patterns of absent gradients to alternate, and few enough to bound the tables.
const KEPT: usize = 8;

pub(super) struct Programs<Key> {
    pub engine: Engine,
    /// The selected one is last.
    recent: Vec<(Key, Program)>,
}

impl<Key: Clone + PartialEq> Programs<Key> {
    pub fn new(engine: Engine) -> Self {
        Self { engine, recent: Vec::new() }
    }

    /// Makes this the program that [`Self::bind`] takes, planning it unless it is kept.
    pub fn select(&mut self, key: &Key, plan: impl FnOnce() -> Result<Plan>) -> Result<()> {
        match self.recent.iter().rposition(|(other, _)| other == key) {
            Some(position) => {
                self.engine.reserve(&self.recent[position].1.plan)?;
                self.recent[position..].rotate_left(1);
            }
            None => {
                let program = self.engine.prepare(plan()?)?;
                self.recent.drain(..self.recent.len().saturating_sub(KEPT - 1));
                self.recent.push((key.clone(), program));
            }
        }
        Ok(())
    }

    pub fn bind<'a>(&'a mut self, bindings: Bindings<'a>) -> Result<Run<'a>> {
        let (_, program) =
            self.recent.last().ok_or_else(|| Error::Plan("none is selected".into()))?;
        self.engine.bind(program, bindings)
    }

    pub fn selected(&self) -> Option<&Plan> {
        self.recent.last().map(|(_, program)| &program.plan)
    }

    pub fn prepare_exchanges(&mut self, world: &ProcessGroup) -> Result<()> {
        let Some((_, program)) = self.recent.last() else { return Ok(()) };
        self.engine.prepare_exchanges(&program.plan, world)
    }

    pub fn forget(&mut self) {
        self.recent.clear();
    }

    /// Also gives back the scratch and the staging ring.
    pub fn release(&mut self) {
        self.forget();
        self.engine.release(Arena::Scratch);
        self.engine.release(Arena::Staging);
    }

    pub fn product_kernels(&self) -> Vec<String> {
        self.recent.last().map(|(_, program)| program.product_kernels()).unwrap_or_default()
    }

    pub fn ledger(&self) -> Ledger {
        self.engine.ledger(self.recent.iter().map(|(_, program)| program))
    }

    #[cfg(test)]
    pub fn selected_plan(&mut self) -> &mut Plan {
        &mut self.recent.last_mut().unwrap().1.plan
    }
}
