//! Runs a rule's stages on whole matrices at their owner, and moves what those need and give.
//!
//! A stage that sees the weights has them gathered beside d, and its factor table goes out beside U.
//! State with a value for each line is changed by the owner alone, and sent to the other ranks that
//! keep it at the end of the step. So no sum is ever split between ranks.

use super::graph::reserve;
use super::job::Job;
use super::planner::Planner;
use super::traffic::{RECEIVED, SENT, Side, Traffic};
use crate::DType;
use crate::model::Piece;
use crate::op::{Arena, FactorTable, Move, PAIR_BYTES, Place, Role, Slot, Work};
use crate::rule::{Stage, WholePiece};

impl Planner<'_> {
    /// Starts the exchange that takes this rank's shards of the weights to their owners.
    pub fn gather_weights(&mut self, traffic: &Traffic) {
        let mut copies = Vec::new();
        for &index in &traffic.jobs {
            let job = &self.schedule.jobs[index];
            let sent = job.seen.into_iter().flat_map(|it| traffic.weights.of(SENT, index, it));
            for (shard, target) in sent {
                let source = in_tensor(job, Role::Weight, shard.elements.start);
                let count = shard.elements.len();
                copies.push(Move { source, target, count });
                // An odd run of bf16 is padded, and nothing may be sent that was never written.
                if job.seen == Some(DType::Bf16) && count % 2 == 1 {
                    copies.push(Move { source, target: target.skip(count), count: 1 });
                }
            }
        }
        self.builder.kernel(Work::Copy(copies));
        self.builder.exchange(traffic.weights.exchange());
    }

    /// Adds the stages of a batch whose U is at `u`, with the scratch from byte `spare` on. Returns each
    /// member's factor table, if it has one. Members that are not split may have those from `pairs` on.
    pub fn stages(
        &mut self,
        u: impl Fn(usize) -> Place,
        (mut spare, pairs): (usize, Option<usize>),
        members: &[usize],
        traffic: &Traffic,
    ) -> Vec<Option<FactorTable>> {
        let (jobs, tensors) = (&self.schedule.jobs, self.schedule.request.tensors);
        let spec = &tensors[jobs[members[0]].tensor];
        let (mut all, mut tables) = (Vec::new(), vec![None; members.len()]);
        let (mut arriving, mut leaving) = (Vec::new(), Vec::new());
        for (position, &index) in members.iter().enumerate().filter(|_| !spec.stages.is_empty()) {
            let job = &jobs[index];
            let seen =
                self.whole_weights(index, traffic, &mut spare, &mut arriving).map(|weights| {
                    let start = match pairs {
                        Some(first) => first + position * PAIR_BYTES,
                        None => reserve(&mut spare, job.factor_pairs() * PAIR_BYTES),
                    };
                    (weights, start, job.factor_table(Place::in_scratch(DType::F32, start)))
                });
            if let Some((.., table)) = seen {
                let (source, count) = (table.place, table.len());
                let sent = traffic.factors.of(SENT, index, DType::F32);
                leaving.extend(sent.map(|(_, target)| Move { source, target, count }));
                tables[position] = Some(table);
            }

            let mut kept =
                spec.line_state().zip(job.kept_by(self.rank).map(|it| it.elements.start));
            for piece in job.pieces() {
                let state = kept.as_mut().map(|(buffer, next)| {
                    let first =
                        std::mem::replace(next, *next + buffer.extent.lines(&piece).count());
                    in_tensor(job, buffer.role, first)
                });
                let weights = seen.map(|(weights, start, FactorTable { unit, .. })| {
                    let byte = |element: usize| start + element / unit * PAIR_BYTES;
                    (place_of(&piece, weights), byte(piece.start)..byte(piece.start + piece.run))
                });
                let (u, scratch) =
                    (place_of(&piece, u(position)), spare.next_multiple_of(PAIR_BYTES));
                spare = scratch + piece.rows.max(piece.columns) * Stage::LINE_BYTES;
                all.push(WholePiece { tensor: job.tensor, piece, u, state, weights, scratch });
            }
            self.builder.need(Arena::Scratch, spare);
        }
        let kernels = spec.stages.iter().flat_map(|stage| (stage.kernels)(all.clone()));
        let works = [Work::Copy(arriving)].into_iter().chain(kernels).chain([Work::Copy(leaving)]);
        works.for_each(|work| self.builder.kernel(work));
        tables
    }

    /// Where a job's weights are whole, once any `copies` are made. `None` if nothing here needs them.
    fn whole_weights(
        &self,
        index: usize,
        traffic: &Traffic,
        spare: &mut usize,
        copies: &mut Vec<Move>,
    ) -> Option<Place> {
        let job = &self.schedule.jobs[index];
        let shard = job.seen.and(job.shard_of(self.rank))?;
        let own = in_tensor(job, Role::Weight, shard.elements.start);
        let Some(dtype) = job.gathered_weights() else { return Some(own) };
        let (start, columns) =
            (reserve(spare, job.matrix().len() * dtype.bytes()), job.matrix().columns);
        let whole = Place { columns, stride: columns, ..Place::in_scratch(dtype, start) };
        for (shard, first) in traffic.weights.of(RECEIVED, index, dtype).chain([(shard, own)]) {
            for (elements, target) in self.places(job, shard, whole) {
                let source = first.skip(elements.start - shard.elements.start);
                copies.push(Move { source, target, count: elements.len() });
            }
        }
        Some(whole)
    }

    /// Sends each line's new state from its owner to the other ranks that keep it.
    pub fn share_line_state(&mut self) {
        let (jobs, kept) = (&self.schedule.jobs, &self.schedule.kept);
        if kept.iter().all(Vec::is_empty) {
            return;
        }
        let (side, _) = Side::of_line_state(jobs, self.rank, &kept[self.rank]);
        let (mut leaving, mut arriving) = (Vec::new(), Vec::new());
        for index in kept[self.rank].iter().map(|&index| index as usize) {
            let job = &jobs[index];
            let buffer = self.schedule.request.tensors[job.tensor].line_state();
            let Some((buffer, shard)) = buffer.zip(job.kept_by(self.rank)) else { continue };
            let (own, count) =
                (in_tensor(job, buffer.role, shard.elements.start), shard.elements.len());
            let [sent, received] = [SENT, RECEIVED].map(|it| side.of(it, index, DType::F32));
            leaving.extend(sent.map(|(_, target)| Move { source: own, target, count }));
            arriving.extend(received.map(|(_, source)| Move { source, target: own, count }));
        }
        self.builder.kernel(Work::Copy(leaving));
        let exchange = self.builder.exchange(side.exchange());
        self.builder.await_exchange(Some(exchange));
        self.builder.kernel(Work::Copy(arriving));
    }
}

fn in_tensor(job: &Job, role: Role, start: usize) -> Place {
    Place::consecutive(Slot::Tensor(job.tensor, role), start)
}

/// Within a stored matrix, which has no gaps if it is cut.
fn place_of(piece: &Piece, matrix: Place) -> Place {
    let Piece { start, run, period, .. } = *piece;
    if run == period {
        matrix
    } else {
        Place { start: matrix.start + start, columns: run, stride: period, ..matrix }
    }
}
