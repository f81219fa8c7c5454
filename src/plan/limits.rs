//! Refuses a step whose plans would be too long to make, before any list of its matrices is.

use itertools::Itertools;

use super::matrix::MatrixClass;
use super::request::{Request, TensorSpec};
use super::staging::StagingRing;
use super::state::StateMap;
use crate::model::{Matrices, Matrix, Piece};
use crate::{Error, Offload, Result, Settings, Sharding};

/// Over all batches. Each is about four operations, so this bounds the time and memory of planning.
const MAX_ITERATION_STEPS: f64 = (1 << 19) as f64;
/// Of a staging buffer, on one rank. Each is three operations.
const MAX_LOADS: usize = 1 << 20;
/// Bounds the launch tables, which have an item for each run of elements that has a scale of its own.
const MAX_RUNS: usize = 1 << 20;

impl Request<'_> {
    pub(super) fn check_limits(&self) -> Result<()> {
        // State with a value for each line has shards of its own.
        let keeping = self.tensors.iter().filter(|tensor| tensor.line_state().is_some());
        let all = self.tensors.iter().chain(keeping);
        Sharding::check_shards(all.map(|it| (&*it.name, &*it.shape, &it.route, &it.sharding)))?;

        let steps = self.tensors.iter().map(|it| Ok(self.batches(it)? * it.iteration.steps as f64));
        if steps.sum::<Result<f64>>()? > MAX_ITERATION_STEPS {
            let reason = "a step's batches of matrices would take over 2^19 Newton-Schulz steps in \
                all; make one of these larger";
            return Err(Error::option("chunk size or workspace", reason));
        }
        if self.loads()? > MAX_LOADS {
            let reason = "a rank's offloaded state would fill a staging buffer over 2^20 times in a \
                step; make it larger, or shard the state";
            return Err(Error::option("staging", reason));
        }
        let mut runs = 0;
        for (tensor, _) in self.tensors.iter().zip(self.present).filter(|(_, present)| **present) {
            runs += scaled_runs(tensor)?;
            if runs > MAX_RUNS {
                let reason = "its pieces differ in scale, and such pieces make over 2^20 separate \
                    runs of elements; make them equal, or cut rows instead of stored columns";
                return Err(Error::tensor(&tensor.name, reason));
            }
        }
        Ok(())
    }

    /// Those of rank 0, whose blocks are the largest in a mesh of the usual order.
    fn loads(&self) -> Result<usize> {
        let Settings { offload, staging_bytes, .. } = *self.settings;
        if offload == Offload::None {
            return Ok(0);
        }
        let blocks = self.tensors.iter().map(|it| it.sharding.block(&it.shape, 0));
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        let map = StateMap::new(self.tensors, 0, |tensor| blocks[tensor].shape(), offload);
        Ok(StagingRing::new(map, staging_bytes).map_or(0, |ring| ring.loads()))
    }

    /// The batches that a tensor's matrices fill, if each holds as many as the settings allow.
    fn batches(&self, tensor: &TensorSpec) -> Result<f64> {
        let TensorSpec { name, shape, route, iteration, .. } = tensor;
        let Matrices { batch, heights, columns, .. } = route.cut(name, shape)?;
        let chunk_size = self.settings.chunk_size.filter(|_| self.world_size > 1);
        let share = |rows| {
            let most =
                self.settings.scratch_bytes() / MatrixClass { rows, columns, iteration }.bytes();
            batch as f64 / most.min(chunk_size.unwrap_or(most)).max(1) as f64
        };
        Ok(heights.into_iter().map(share).sum())
    }
}

/// The runs that a tensor's update is cut into if its pieces differ in scale, and else 0.
fn scaled_runs(tensor: &TensorSpec) -> Result<usize> {
    let Matrices { batch, heights, columns, .. } = tensor.route.cut(&tensor.name, &tensor.shape)?;
    // With a stage that sees the weights, a factor table takes the place of the scales.
    let Some(&rows) = heights.first().filter(|_| !tensor.sees_weights()) else { return Ok(0) };
    let pieces = tensor.route.pieces(&Matrix { start: 0, rows, columns }).unwrap_or_default();
    let mut scales = pieces.iter().map(Piece::size).map(|it| tensor.scale.of(it[0], it[1]));
    let runs: usize = pieces.iter().map(|piece| rows * columns / piece.period).sum();
    Ok(if scales.all_equal() { 0 } else { batch * runs })
}
