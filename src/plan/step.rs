//! One rank's plan for a step.
//!
//! A chunk goes through: momentum on shards, a gather of d to the owners, the iteration, a scatter
//! of U, and the update on shards. An owner works on its own part in place, so a rank that is
//! alone has no chunks and only the middle stage.

use std::ops::Range;

use super::batch::{Batch, Kind};
use super::holding::Part;
use super::schedule::{Job, Schedule};
use super::sections::{Parcel, Sections};
use super::{
    Builder, Exchange, HALF_BYTES, Momentum, Move, Place, Plan, QkClip, Slot, Span, SumSquares,
    Update, Work, spans,
};
use crate::layout::Rectangle;
use crate::{DType, Route};

/// One rank's share in one chunk.
struct Traffic<'a> {
    jobs: Vec<usize>,
    gather: [Sections<'a>; 2],
    scatter: [Sections<'a>; 2],
    /// The elements of the workspace where its two buffers start. Both exchanges use them: the
    /// first is over before U is written, and d has been read before the second starts.
    buffers: [usize; 2],
}

/// Indices into the pairs of [`Traffic`].
const SENT: usize = 0;
const RECEIVED: usize = 1;

impl Traffic<'_> {
    fn exchange(&self, sections: &[Sections; 2]) -> Exchange {
        let [sends, receives] =
            [SENT, RECEIVED].map(|side| sections[side].messages(self.buffers[side]));
        Exchange { sends, receives }
    }

    fn place(&self, side: usize, dtype: DType, offset: usize) -> Place {
        Place::consecutive(Slot::Workspace(dtype), self.buffers[side] + offset)
    }
}

struct Planner<'a> {
    schedule: &'a Schedule<'a>,
    rank: usize,
    builder: Builder,
    /// The byte of the workspace where batches start, after the exchange buffers.
    batch_start: usize,
}

impl Schedule<'_> {
    pub fn plan(&self, rank: usize) -> Plan {
        let mut planner =
            Planner { schedule: self, rank, builder: Builder::default(), batch_start: 0 };
        planner.pipeline();
        planner.clip();
        Plan { guard: planner.whole_blocks(|_| true), ..planner.builder.plan }
    }
}

impl<'a> Planner<'a> {
    fn pipeline(&mut self) {
        let Schedule { ring, chunks, local, .. } = self.schedule;
        let traffic = self.lay_out_traffic();
        let ahead = ring.warmup.min(chunks.len());
        let mut gathers: Vec<_> =
            (0..ahead).map(|chunk| self.gather(chunk, &traffic[chunk])).collect();

        // Work that needs no traffic hides the first gathers.
        let local: Vec<usize> = local[self.rank].iter().map(|&job| job as usize).collect();
        self.iterate(&self.traffic(local));
        let adamw = self.whole_blocks(|route| *route == Route::AdamW);
        self.builder.kernel(Work::AdamW(adamw));

        let mut previous = None;
        for (chunk, current) in traffic.iter().enumerate() {
            if let Some(next) = traffic.get(chunk + ahead) {
                gathers.push(self.gather(chunk + ahead, next));
            }
            self.builder.await_exchange(gathers[chunk]);
            self.iterate(current);
            let scatter = chunks[chunk]
                .scatters
                .then(|| self.builder.exchange(current.exchange(&current.scatter)));
            // The update lags by a chunk, so that its scatter runs beside the next iteration.
            if let Some((scatter, traffic)) = previous.replace((scatter, current)) {
                self.update_shards(scatter, traffic);
            }
        }
        if let Some((scatter, traffic)) = previous {
            self.update_shards(scatter, traffic);
        }
    }

    /// Works out every chunk's messages, and gives the chunks a ring of buffers.
    fn lay_out_traffic(&mut self) -> Vec<Traffic<'a>> {
        let Schedule { ring, chunks, shared, .. } = self.schedule;
        let mut lists = vec![Vec::new(); chunks.len()];
        shared[self.rank].iter().for_each(|&(chunk, job)| lists[chunk as usize].push(job as usize));
        let mut traffic: Vec<Traffic> = lists.into_iter().map(|jobs| self.traffic(jobs)).collect();

        let ring = ring.len();
        for first in 0..ring.min(chunks.len()) {
            for side in [SENT, RECEIVED] {
                let sharing = traffic[first..].iter().step_by(ring);
                let len =
                    sharing.map(|t| t.gather[side].len.max(t.scatter[side].len)).max().unwrap_or(0);
                let start =
                    self.builder.reserve(&mut self.batch_start, len * HALF_BYTES) / HALF_BYTES;
                traffic[first..].iter_mut().step_by(ring).for_each(|t| t.buffers[side] = start);
            }
        }
        traffic
    }

    fn traffic(&self, jobs: Vec<usize>) -> Traffic<'a> {
        let (all, rank) = (&self.schedule.jobs, self.rank);
        let [mut gather, mut scatter] = [(); 2].map(|()| [Vec::new(), Vec::new()]);
        for &index in &jobs {
            let (job, parcel) = (&all[index], |part| Parcel { job: index, part });
            if let Some(part) = job.part_of(rank) {
                gather[SENT].extend(job.gatherers(rank).map(|owner| (owner, parcel(part))));
                scatter[RECEIVED].extend(job.supplier(rank).map(|owner| (owner, parcel(part))));
            }
            if job.is_owner(rank) {
                gather[RECEIVED]
                    .extend(job.gathered_by(rank).map(|part| (part.rank, parcel(part))));
                let supplied =
                    job.parts().iter().filter(|part| job.supplier(part.rank) == Some(rank));
                scatter[SENT].extend(supplied.map(|part| (part.rank, parcel(part))));
            }
        }
        let [gather, scatter] =
            [gather, scatter].map(|sides| sides.map(|list| Sections::new(all, list)));
        Traffic { jobs, gather, scatter, buffers: [0, 0] }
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
            .then(|| self.builder.exchange(traffic.exchange(&traffic.gather)))
    }

    /// Iterates the matrices that this rank owns, in batches that fit the workspace.
    fn iterate(&mut self, traffic: &Traffic) {
        let Schedule { request, jobs, .. } = self.schedule;
        let mut kinds: Vec<(Kind, Vec<usize>)> = Vec::new();
        for &job in traffic.jobs.iter().filter(|&&job| jobs[job].is_owner(self.rank)) {
            let kind = request.kind(&jobs[job]);
            match kinds.iter_mut().find(|(other, _)| *other == kind) {
                Some((_, alike)) => alike.push(job),
                None => kinds.push((kind, vec![job])),
            }
        }
        let budget_bytes = request.settings.scratch_bytes().saturating_sub(self.batch_start);
        for (kind, alike) in kinds {
            let mut done = 0;
            for size in kind.batch_sizes(alike.len(), budget_bytes) {
                let members = &alike[done..done + size];
                let batch = Batch::new(&mut self.builder, self.batch_start, kind, size);
                self.assemble(&batch, members, traffic);
                let u = batch.iterate(&mut self.builder, |index| batch.direction(index), None);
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

    fn update_shards(&mut self, scatter: Option<usize>, traffic: &Traffic) {
        let mut updates = Vec::new();
        for &index in &traffic.jobs {
            let job = &self.schedule.jobs[index];
            for (part, offset) in traffic.scatter[RECEIVED].of(index) {
                let source = traffic.place(RECEIVED, self.operand(job), offset);
                updates.push(self.update(job, part.elements.clone(), source));
            }
        }
        self.builder.await_exchange(scatter);
        self.builder.kernel(Work::Update(updates));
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
    Span { tensor: job.tensor, elements }
}
