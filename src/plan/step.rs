//! One rank's plan for a step.
//!
//! A chunk goes through: momentum on shards, a gather of d to the owners, the iteration, a scatter
//! of U, and the update on shards. An owner works on its own part in place, so a rank that is
//! alone has no chunks and only the middle stage.

use std::ops::Range;

use super::batch::{Batch, Kind};
use super::holding::Part;
use super::schedule::{Job, Schedule};
use super::sections::Round;
use super::staging::Ring;
use super::traffic::{RECEIVED, SENT, Traffic};
use super::{
    Arena, Builder, Momentum, Move, Place, Plan, QkClip, Span, SumSquares, Update, Work, spans,
};
use crate::layout::Rectangle;
use crate::{DType, Route};

struct Planner<'a> {
    schedule: &'a Schedule<'a>,
    rank: usize,
    builder: Builder,
}

impl Schedule<'_> {
    pub fn plan(&self, rank: usize) -> Plan {
        let ring = Ring::new(self.state_map(rank), self.request.settings.staging_bytes);
        let mut planner = Planner { schedule: self, rank, builder: Builder::new(ring) };
        planner.builder.need(Arena::Exchange, self.exchange_bytes);
        planner.pipeline();
        planner.clip();
        Plan { guard: planner.whole_blocks(|_| true), ..planner.builder.plan }
    }
}

impl Planner<'_> {
    fn pipeline(&mut self) {
        let Schedule { ring, chunks, local, .. } = self.schedule;
        let (traffic, _) = Traffic::of_chunks(self.schedule, self.rank);
        let ahead = ring.warmup.min(chunks.len());
        let mut gathers: Vec<_> =
            (0..ahead).map(|chunk| self.gather(chunk, &traffic[chunk])).collect();

        // Work that needs no traffic hides the first gathers.
        let local: Vec<usize> = local[self.rank].iter().map(|&job| job as usize).collect();
        self.iterate(&Traffic::new(self.schedule, self.rank, local));
        let adamw = self.whole_blocks(|route| *route == Route::AdamW);
        self.builder.kernel(Work::AdamW(adamw));

        let mut scatters = Vec::new();
        for (chunk, current) in traffic.iter().enumerate() {
            if let Some(next) = traffic.get(chunk + ahead) {
                gathers.push(self.gather(chunk + ahead, next));
            }
            self.builder.await_exchange(gathers[chunk]);
            self.iterate(current);
            scatters.push(self.scatter(current, Round { index: 0, count: chunks[chunk].scatters }));
            if let Some(earlier) = chunk.checked_sub(ring.lag) {
                self.update_shards(earlier, &traffic[earlier], scatters[earlier]);
            }
        }
        for last in chunks.len().saturating_sub(ring.lag)..chunks.len() {
            self.update_shards(last, &traffic[last], scatters[last]);
        }
    }

    /// Momentum on the parts that others iterate, and the exchange that takes d to them.
    fn gather(&mut self, chunk: usize, traffic: &Traffic) -> Option<usize> {
        let (mut momentum, mut copies) = (Vec::new(), Vec::new());
        for &index in &traffic.jobs {
            let job = &self.schedule.jobs[index];
            let Some(part) = job.part_of(self.rank) else { continue };
            let mut sent =
                traffic.gather[SENT].of(index).map(|(_, at)| traffic.place(SENT, DType::Bf16, at));
            let direction = sent.next();
            if direction.is_some() || !job.is_owner(self.rank) {
                momentum.push(Momentum {
                    span: span(job, part.elements.clone()),
                    direction,
                    sums: None,
                });
            }
            if let Some(source) = direction {
                copies.extend(sent.map(|target| Move {
                    source,
                    target,
                    count: part.elements.len(),
                }));
            }
        }
        self.builder.kernel(Work::Momentum(momentum));
        self.builder.kernel(Work::Copy(copies));
        self.schedule.chunks[chunk]
            .gathers
            .then(|| self.builder.exchange(traffic.exchange(&traffic.gather, Round::ONLY)))
    }

    /// Iterates the matrices that this rank owns, in batches that fit the workspace.
    fn iterate(&mut self, traffic: &Traffic) {
        let Schedule { request, jobs, exchange_bytes, .. } = self.schedule;
        let mut kinds: Vec<(Kind, Vec<usize>)> = Vec::new();
        for &job in traffic.jobs.iter().filter(|&&job| jobs[job].is_owner(self.rank)) {
            let kind = request.kind(&jobs[job]);
            match kinds.iter_mut().find(|(other, _)| *other == kind) {
                Some((_, alike)) => alike.push(job),
                None => kinds.push((kind, vec![job])),
            }
        }
        let budget_bytes = request.settings.scratch_bytes().saturating_sub(*exchange_bytes);
        for (kind, alike) in kinds {
            let mut done = 0;
            let limit = alike.iter().filter_map(|&job| {
                let (job, ring) = (&jobs[job], self.builder.ring()?);
                Some(ring.batch_limit(job.tensor, job.part_of(self.rank)?.elements.len()))
            });
            let limit = limit.min().unwrap_or(usize::MAX);
            for size in kind.batch_sizes(alike.len(), budget_bytes, limit) {
                let members = &alike[done..done + size];
                let batch = Batch::new(&mut self.builder, kind, size);
                self.assemble(&batch, members, traffic);
                let u = batch.iterate(
                    &mut self.builder,
                    |index| batch.direction(index),
                    batch.directions(),
                    None,
                );
                self.distribute(|index| u.matrix(index), members, traffic);
                done += size;
            }
        }
    }

    /// Puts each matrix's d together, with its block sums.
    fn assemble(&mut self, batch: &Batch, members: &[usize], traffic: &Traffic) {
        let (mut momentum, mut copies, mut unsummed) = (Vec::new(), Vec::new(), Vec::new());
        for (position, &index) in members.iter().enumerate() {
            let job = &self.schedule.jobs[index];
            let (d, count) = (batch.direction(position), job.matrix().len());
            let mut sums = Some(batch.sums(position));

            // If others gather this rank's part too, its d is already in the send buffer.
            let sent = traffic.gather[SENT].of(index).next();
            if let (Some(part), None) = (job.part_of(self.rank), sent) {
                for (elements, direction) in self.places(job, part, d) {
                    let sums = sums.take_if(|_| elements.len() == count);
                    momentum.push(Momentum {
                        span: span(job, elements),
                        direction: Some(direction),
                        sums,
                    });
                }
            }
            let received = traffic.gather[RECEIVED].of(index).map(|parcel| (RECEIVED, parcel));
            for (side, (part, offset)) in received.chain(sent.map(|parcel| (SENT, parcel))) {
                for (elements, target) in self.places(job, part, d) {
                    let source = traffic.place(
                        side,
                        DType::Bf16,
                        offset + elements.start - part.elements.start,
                    );
                    copies.push(Move { source, target, count: elements.len() });
                }
            }
            unsummed.extend(sums.map(|sums| SumSquares { source: d, count, sums }));
        }
        self.builder.kernel(Work::Momentum(momentum));
        self.builder.kernel(Work::Copy(copies));
        self.builder.kernel(Work::SumSquares(unsummed));
    }

    /// Updates this rank's own part of each matrix, and packs U for the other holders.
    fn distribute(&mut self, u: impl Fn(usize) -> Place, members: &[usize], traffic: &Traffic) {
        let (mut updates, mut copies) = (Vec::new(), Vec::new());
        for (position, &index) in members.iter().enumerate() {
            let job = &self.schedule.jobs[index];
            if let Some(part) = job.part_of(self.rank) {
                let own = self.places(job, part, u(position));
                updates.extend(own.map(|(elements, source)| self.update(job, elements, source)));
            }
            for (part, offset) in traffic.scatter[SENT].of(index) {
                for (elements, source) in self.places(job, part, u(position)) {
                    let target = traffic.place(
                        SENT,
                        self.operand(job),
                        offset + elements.start - part.elements.start,
                    );
                    copies.push(Move { source, target, count: elements.len() });
                }
            }
        }
        self.builder.kernel(Work::Copy(copies));
        self.builder.kernel(Work::Update(updates));
    }

    /// `None` after the last round.
    fn scatter(&mut self, traffic: &Traffic, round: Round) -> Option<usize> {
        (round.index < round.count)
            .then(|| self.builder.exchange(traffic.exchange(&traffic.scatter, round)))
    }

    /// Applies the round of the scatter that is under way, and then each of the others.
    fn update_shards(&mut self, chunk: usize, traffic: &Traffic, mut scatter: Option<usize>) {
        let count = self.schedule.chunks[chunk].scatters;
        for index in 0..count {
            let arrivals = traffic.scatter[RECEIVED].arrivals(Round { index, count });
            let updates = arrivals.map(|(job, elements, offset)| {
                let job = &self.schedule.jobs[job];
                self.update(job, elements, traffic.place(RECEIVED, self.operand(job), offset))
            });
            let updates = Work::Update(updates.collect());
            self.builder.await_exchange(scatter);
            self.builder.kernel(updates);
            scatter = self.scatter(traffic, Round { index: index + 1, count });
        }
    }

    fn update(&self, job: &Job, elements: Range<usize>, source: Place) -> Update {
        let rule = self.schedule.request.tensors[job.tensor].scale;
        Update {
            span: span(job, elements),
            source,
            scale: rule.of(job.matrix().rows, job.matrix().columns),
        }
    }

    fn operand(&self, job: &Job) -> DType {
        self.schedule.request.tensors[job.tensor].iteration.operand
    }

    /// Cuts a part into runs of its holder's block, each with its place in a whole matrix.
    fn places(
        &self,
        job: &Job,
        part: &Part,
        matrix: Place,
    ) -> impl Iterator<Item = (Range<usize>, Place)> + use<> {
        let shape = &self.schedule.request.tensors[job.tensor].shape;
        let rectangles = job.holding.ranks[part.rank].block.rectangles(shape, job.matrix());
        rectangles.into_iter().map(move |rectangle| {
            let Rectangle { start, rows, columns } = &rectangle;
            let corner = matrix.start + rows.start * matrix.stride + columns.start;
            (
                *start..start + rectangle.len(),
                Place { start: corner, columns: columns.len(), ..matrix },
            )
        })
    }

    /// This rank's elements of every tensor that has a gradient and a wanted route.
    fn whole_blocks(&self, wanted: impl Fn(&Route) -> bool) -> Vec<Span> {
        let Schedule { request, holdings, .. } = self.schedule;
        let tensors = (0..holdings.len())
            .filter(|&t| request.present[t] && wanted(&request.tensors[t].route));
        tensors
            .flat_map(|tensor| spans(tensor, 0..holdings[tensor].ranks[self.rank].block.len()))
            .collect()
    }

    fn clip(&mut self) {
        let Schedule { request, holdings, .. } = self.schedule;
        let mut items = Vec::new();
        for (factor, head) in
            request.clip.iter().enumerate().filter(|(_, head)| request.present[head.tensor])
        {
            let shape = &request.tensors[head.tensor].shape;
            let row_len: usize = shape[1..].iter().product();
            let block = &holdings[head.tensor].ranks[self.rank].block;
            let elements = block.local(shape, head.rows.start * row_len..head.rows.end * row_len);
            items.extend(spans(head.tensor, elements).map(|span| QkClip { span, factor }));
        }
        self.builder.kernel(Work::QkClip(items));
    }
}

fn span(job: &Job, elements: Range<usize>) -> Span {
    Span::new(job.tensor, elements)
}
