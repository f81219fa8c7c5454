//! The whole tensors that ranks cut their blocks from.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use crate::inspect::lock;
use crate::lab::model::{Array, Entry, Problem};
use crate::{Block, Error, Result};

/// A step, or `None` for the weight, and the tensor's name.
type Key = (Option<usize>, String);
type Whole = Arc<OnceLock<Result<Option<Array>>>>;

/// Makes or reads each tensor once for all the ranks of a process, and keeps it until each has its block.
pub(super) struct Wholes<'a> {
    pub problem: &'a Problem,
    /// How many ranks of this process want each tensor.
    readers: usize,
    /// Each with the number of ranks that have asked for it.
    pending: Mutex<HashMap<Key, (Whole, usize)>>,
}

impl<'a> Wholes<'a> {
    pub fn new(problem: &'a Problem, readers: usize) -> Self {
        Self { problem, readers, pending: Mutex::default() }
    }

    pub fn weight(&self, entry: &Entry, block: &Block) -> Result<Array> {
        let block =
            self.block((None, entry.name.clone()), block, || self.problem.weight(entry).map(Some))?;
        block.ok_or_else(|| Error::tensor(&entry.name, "it has no weight"))
    }

    pub fn gradient(&self, step: usize, entry: &Entry, block: &Block) -> Result<Option<Array>> {
        self.block((Some(step), entry.name.clone()), block, || self.problem.gradient(step, entry))
    }

    fn block(
        &self,
        key: Key,
        block: &Block,
        make: impl FnOnce() -> Result<Option<Array>>,
    ) -> Result<Option<Array>> {
        let mut pending = lock(&self.pending);
        let (whole, asked) = pending.remove(&key).unwrap_or_default();
        if asked + 1 < self.readers {
            pending.insert(key, (whole.clone(), asked + 1));
        }
        drop(pending);
        let whole = whole.get_or_init(make).as_ref().map_err(Clone::clone)?;
        Ok(whole.as_ref().map(|whole| whole.block(block)))
    }
}
