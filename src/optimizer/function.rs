//! The caller's own function in place of the iteration, and what a step does when that fails.

use std::cell::OnceCell;

use crate::{Error, Result, Tensor};

/// Reads a batch of directions and writes their updates, in the order of the optimizer's stream.
/// The two tensors may share memory, and neither may be kept.
pub(super) type Function = dyn Fn(&Tensor, &Tensor) -> Result<()> + Send + Sync;

/// One step's calls of a function.
pub(super) struct Calls<'a> {
    function: &'a Function,
    failure: OnceCell<Error>,
}

impl<'a> Calls<'a> {
    pub fn new(function: &'a Function) -> Self {
        Self { function, failure: OnceCell::new() }
    }

    /// Other ranks wait for this one's exchanges. So after a failure the plan goes on to its end,
    /// with updates of zero, and the ranks learn of it then.
    pub fn call(&self, directions: &Tensor, updates: &Tensor) -> Result<()> {
        let called = self.result().and_then(|()| (self.function)(directions, updates));
        called.or_else(|error| {
            self.failure.get_or_init(|| error);
            let scratch = updates.memory();
            scratch.device().fill(scratch, 0)
        })
    }

    /// The first failure, if there was one.
    pub fn result(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}
