//! What the parts of one rank's planning share.

use std::ops::Range;

use super::builder::PlanBuilder;
use super::distribution::Shard;
use super::job::Job;
use super::schedule::Schedule;
use crate::layout::Rectangle;
use crate::op::Place;

pub(super) struct Planner<'a> {
    pub schedule: &'a Schedule<'a>,
    pub rank: usize,
    /// The scratch that a batch may take.
    pub budget_bytes: usize,
    pub builder: PlanBuilder,
}

impl Planner<'_> {
    /// Cuts a shard into runs of its holder's block, each with its place in a whole matrix.
    pub fn places(&self, job: &Job, shard: &Shard, matrix: Place) -> Vec<(Range<usize>, Place)> {
        let shape = &self.schedule.request.tensors[job.tensor].shape;
        let rectangles = job.distribution.ranks[shard.rank].block.rectangles(shape, job.matrix());
        let place = |rectangle: Rectangle| {
            let Rectangle { start, rows, columns } = &rectangle;
            let corner = matrix.start + rows.start * matrix.stride + columns.start;
            let place = Place { start: corner, columns: columns.len(), ..matrix };
            (*start..start + rectangle.len(), place)
        };
        rectangles.into_iter().map(place).collect()
    }
}
