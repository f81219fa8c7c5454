//! The workloads of `bench/workloads.json`, which `bench/peers.py` reads too.

use std::sync::LazyLock;

use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{Error, Result, Route};

/// The shape of a batch: matrices, rows, columns.
pub type Shape = [usize; 3];

/// Each map keeps the file's order.
#[derive(Default, Deserialize)]
pub struct Workloads {
    pub orthogonalize: Map<String, Value>,
    /// Batches from other real models.
    pub others: Map<String, Value>,
    /// Thin, small and lone matrices.
    pub small: Map<String, Value>,
    pub step: Map<String, Value>,
}

impl Workloads {
    pub fn get() -> &'static Self {
        // The tests of the built-in models fail if the file does not parse.
        static ALL: LazyLock<Workloads> = LazyLock::new(|| {
            serde_json::from_str(include_str!("../../../bench/workloads.json")).unwrap_or_default()
        });
        &ALL
    }

    /// A workload's name, or a shape such as `16x1024x4096` or `1024x4096`.
    pub fn batch(&self, name: &str) -> Result<Shape> {
        let sets = [&self.orthogonalize, &self.others, &self.small];
        let listed = sets.iter().find_map(|set| set.get(name));
        let listed = listed.and_then(|value| Vec::deserialize(value).ok());
        let spelled = name.split('x').map(|size| size.parse().ok().filter(|&size| size > 0));
        let sizes: Option<Vec<usize>> = listed.or_else(|| spelled.collect());
        let shape = match sizes.as_deref() {
            Some(&[rows, columns]) => [1, rows, columns],
            Some(&[count, rows, columns]) => [count, rows, columns],
            _ => {
                let names = sets.iter().flat_map(|set| set.keys()).join(", ");
                let reason =
                    format!("'{name}' is neither a shape such as 16x1024x4096 nor one of {names}");
                return Err(Error::option("workload", reason));
            }
        };
        Route::Stack.check(name, &shape).map(|()| shape)
    }

    /// The number of layers, and each one's shapes.
    pub fn step_shapes(&self, name: &str) -> Option<(usize, Vec<Vec<usize>>)> {
        let model = self.step.get(name)?;
        Some((usize::deserialize(&model["layers"]).ok()?, Vec::deserialize(&model["shapes"]).ok()?))
    }
}
