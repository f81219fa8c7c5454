//! A table of measured choices. `docs/kernels.md` has its format.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Choice;
use crate::error::require;
use crate::op::BatchShape;
use crate::{Error, Result, text};

const FORMAT: &str = "orthostep-tuning";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tuning {
    format: String,
    version: u64,
    pub entries: Vec<Tuned>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with a shape and a choice")]
pub(crate) struct Tuned {
    /// Matrices, rows and columns.
    pub shape: [usize; 3],
    pub choice: Choice,
    /// These three are only for people to read.
    pub ms: Option<f64>,
    pub default_ms: Option<f64>,
    pub device: Option<String>,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { format: FORMAT.into(), version: 1, entries: Vec::new() }
    }
}

impl Tuning {
    pub fn read(path: &Path) -> Result<Self> {
        let table: Self = text::read_versioned(path, FORMAT)?;
        for Tuned { shape, choice, .. } in &table.entries {
            let sized = require("shape", 0, !shape.contains(&0), "at least 1 in each place");
            let in_entry = |error| format!("in the entry for {shape:?}, {error}");
            sized.and(choice.validate()).map_err(|error| Error::file(path, in_entry(error)))?;
        }
        Ok(table)
    }

    /// The entry for these rows and columns whose batch is nearest, if it is within a factor of two.
    pub fn find(&self, BatchShape { batch, rows, columns }: BatchShape) -> Option<Choice> {
        let alike = self.entries.iter().filter(|entry| entry.shape[1..] == [rows, columns]);
        let near = alike.filter(|entry| (batch.div_ceil(2)..=2 * batch).contains(&entry.shape[0]));
        let nearest = near.min_by_key(|entry| entry.shape[0].abs_diff(batch));
        nearest.map(|entry| entry.choice)
    }
}
