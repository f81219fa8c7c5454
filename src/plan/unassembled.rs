//! Normalises gathered matrices straight from the exchange buffer, which saves the pass that would put
//! their d together. A norm adds up blocks of the whole matrix, so each shard must start a block.

use super::batch::Batch;
use super::job::Job;
use super::matrix::MAX_RESIDENT_SIDE;
use super::planner::Planner;
use super::traffic::{RECEIVED, SENT, Traffic};
use crate::DType;
use crate::op::{BLOCK, Move, Place, SUM_BYTES, Span, SumSquares, Work};
use crate::rule::Direction;

/// Each shard of a batch's matrices takes a launch to normalise.
const MOST_SHARDS: usize = 8;

/// One shard of a matrix's d, as a run of the matrix's elements.
struct Run {
    first: usize,
    count: usize,
    /// Where it lies in the exchange arena. `None` for this rank's own, which is still to be made.
    gathered: Option<Place>,
}

impl Planner<'_> {
    /// Takes each matrix as far as X, or if their shards do not allow it, adds nothing and returns false.
    pub fn prepare_unassembled(
        &mut self,
        batch: &Batch,
        members: &[usize],
        traffic: &Traffic,
    ) -> bool {
        let runs = members.iter().map(|&index| self.runs(index, traffic));
        let Some(runs) = runs.collect::<Option<Vec<_>>>() else { return false };
        let shards = runs[0].len();
        let is_even =
            (2..=MOST_SHARDS).contains(&shards) && runs.iter().all(|it| it.len() == shards);
        if !(is_even && self.schedule.request.settings.fused && batch.directions().is_some()) {
            return false;
        }

        let (mut directions, mut unsummed) = (Vec::new(), Vec::new());
        let mut moves = vec![Vec::new(); shards];
        for (position, (&index, runs)) in members.iter().zip(runs).enumerate() {
            let job = &self.schedule.jobs[index];
            for (Run { first, count, gathered }, moves) in runs.into_iter().zip(&mut moves) {
                let source = gathered.unwrap_or(batch.direction(position).skip(first));
                let sums = batch.sums(position) + first / BLOCK * SUM_BYTES;
                match job.shard_of(self.rank).filter(|_| gathered.is_none()) {
                    Some(own) => {
                        let span = Span::new(job.tensor, own.elements.clone());
                        directions.push(Direction { span, target: Some(source), sums: Some(sums) });
                    }
                    None => unsummed.push(SumSquares { source, count, sums }),
                }
                moves.push(Move { source, target: batch.first_x(position).skip(first), count });
            }
        }
        self.before_iteration(directions);
        self.builder.kernel(Work::SumSquares(unsummed));
        batch.normalise_shards(&mut self.builder, moves, None);
        true
    }

    /// `None` unless each shard is whole rows from the start of a block on. Or if the matrix is so small
    /// that a product kernel may normalise it as it loads.
    fn runs(&self, index: usize, traffic: &Traffic) -> Option<Vec<Run>> {
        let job: &Job = &self.schedule.jobs[index];
        let (rows, columns) = (job.matrix().rows, job.matrix().columns);
        let whole = Place { columns, stride: columns, ..Place::in_scratch(DType::Bf16, 0) };
        let in_buffer = |side: usize| {
            let parcels = traffic.gather[side].of(index);
            parcels.map(move |(shard, at)| (shard, Some(traffic.place(side, DType::Bf16, at))))
        };
        // If others gather this rank's shard too, its d is already in the send buffer.
        let own = in_buffer(SENT).next().or(job.shard_of(self.rank).map(|shard| (shard, None)));
        let run = |(shard, gathered)| {
            let [(elements, place)] = &self.places(job, shard, whole)[..] else { return None };
            let is_run = place.columns == columns && place.start.is_multiple_of(BLOCK);
            is_run.then(|| Run { first: place.start, count: elements.len(), gathered })
        };
        let runs = in_buffer(RECEIVED).chain(own).map(run).collect::<Option<_>>();
        runs.filter(|_| rows.min(columns) > MAX_RESIDENT_SIDE)
    }
}
