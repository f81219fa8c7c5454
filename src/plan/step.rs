//! One rank's plan for a step.
//!
//! A chunk goes through: momentum on shards, a gather of d to the owners, the iteration, a scatter
//! of U, and the update on shards. An owner works on its own shard in place, so a rank that is
//! alone has no chunks and only the middle stage.

use std::collections::HashMap;
use std::ops::Range;

use super::batch::Batch;
use super::builder::PlanBuilder;
use super::class::{ClassJobs, JobClass};
use super::graph::{HALF_BYTES, Plan};
use super::job::Job;
use super::overlap::{self, BatchStep};
use super::pieces;
use super::planner::Planner;
use super::schedule::Schedule;
use super::sections::Round;
use super::staging::StagingRing;
use super::state::Bank;
use super::traffic::{RECEIVED, SENT, Traffic};
use crate::DType;
use crate::op::*;
use crate::rule::{self, Direction, Orthogonalized, Phase, Rule};

/// With no ring to keep its batches small, a step's scratch is at most this share of its state.
const SCRATCH_SHARE_OF_FETCHED: usize = 4;

impl Schedule<'_> {
    pub fn plan(&self, rank: usize) -> Plan {
        self.plan_with_fetched(rank, &[], &[])
    }

    /// `fetched` lists in rising order the tensors whose offloaded state is on the device already.
    /// The step evicts the `early` ones among them. Neither changes anything that other ranks see.
    pub fn plan_with_fetched(&self, rank: usize, fetched: &[usize], early: &[usize]) -> Plan {
        let (map, settings) = (self.state_map(rank), self.request.settings);
        let mut budget_bytes = settings.scratch_bytes().saturating_sub(self.exchange_bytes);
        let ring = if map.is_all_in(fetched) {
            let share = map.bytes[Bank::Pinned as usize] / SCRATCH_SHARE_OF_FETCHED;
            budget_bytes = budget_bytes.min(share);
            None
        } else {
            StagingRing::new(map.clone(), settings.staging_bytes)
                .map(|ring| ring.passing_over(fetched))
        };
        let builder = PlanBuilder::new(ring);
        let mut planner = Planner { schedule: self, rank, budget_bytes, builder };
        planner.builder.need(Arena::Exchange, self.exchange_bytes);
        planner.pipeline();
        planner.share_line_state();
        planner.clip();
        planner.first_pass();
        planner.builder.plan.evict_early(&map, early);
        planner.builder.plan
    }
}

impl<'a> Planner<'a> {
    /// The guard reads every gradient that the rank has. Of replicas, the first counts in the norm.
    fn first_pass(&mut self) {
        let (Schedule { request, distributions, .. }, rank) = (self.schedule, self.rank);
        let guards = request.settings.guard;
        let counts = |tensor: usize| {
            request.tensors[tensor].is_clipped && distributions[tensor].ranks[rank].replica == 0
        };
        let guard = self.whole_blocks(|tensor| guards && !counts(tensor)).map(Guard).collect();
        let norm = Vec::from_iter(self.whole_blocks(counts).map(|span| GradNorm { span, guards }));
        self.builder.need(Arena::Scratch, if norm.is_empty() { 0 } else { SquareSum::BYTES });
        (self.builder.plan.guard, self.builder.plan.grad_norm) = (guard, norm);
    }

    fn pipeline(&mut self) {
        let Schedule { distributions, jobs, chunks, pipeline, local, shared, .. } = self.schedule;
        let (traffic, _) =
            Traffic::of_chunks(jobs, chunks, *pipeline, self.rank, &shared[self.rank]);
        let ahead = pipeline.warmup.min(chunks.len());
        let mut gathers: Vec<_> =
            (0..ahead).map(|chunk| self.gather(chunk, &traffic[chunk])).collect();

        // Work that needs no traffic hides the first gathers.
        let local: Vec<usize> = local[self.rank].iter().map(|&job| job as usize).collect();
        let others = self.iterate_overlapped(&local);
        self.iterate(&Traffic::new(jobs, self.rank, others));
        let others = self.whole_blocks(|tensor| distributions[tensor].matrices.is_empty());
        let others = others.map(|span| Direction { span, target: None, sums: None });
        self.before_iteration(others.collect());

        let mut scatters = Vec::new();
        for (chunk, current) in traffic.iter().enumerate() {
            if let Some(next) = traffic.get(chunk + ahead) {
                gathers.push(self.gather(chunk + ahead, next));
            }
            self.builder.await_exchange(gathers[chunk]);
            self.iterate(current);
            if chunks[chunk].scatters_factors {
                self.builder.exchange(current.factors.exchange());
            }
            scatters.push(self.scatter(current, Round { index: 0, count: chunks[chunk].scatters }));
            if let Some(earlier) = chunk.checked_sub(pipeline.lag) {
                self.update_shards(earlier, &traffic[earlier], scatters[earlier]);
            }
        }
        for last in chunks.len().saturating_sub(pipeline.lag)..chunks.len() {
            self.update_shards(last, &traffic[last], scatters[last]);
        }
    }

    /// Makes d on the shards that others iterate, and starts the exchange that takes it to them.
    fn gather(&mut self, chunk: usize, traffic: &Traffic) -> Option<usize> {
        if self.schedule.chunks[chunk].gathers_weights {
            self.gather_weights(traffic);
        }
        let (mut directions, mut copies) = (Vec::new(), Vec::new());
        for &index in &traffic.jobs {
            let job = &self.schedule.jobs[index];
            let Some(shard) = job.shard_of(self.rank) else { continue };
            let mut sent =
                traffic.gather[SENT].of(index).map(|(_, at)| traffic.place(SENT, DType::Bf16, at));
            let direction = sent.next();
            if direction.is_some() || !job.is_owner(self.rank) {
                let span = Span::new(job.tensor, shard.elements.clone());
                directions.push(Direction { span, target: direction, sums: None });
            }
            if let Some(source) = direction {
                let count = shard.elements.len();
                copies.extend(sent.map(|target| Move { source, target, count }));
            }
        }
        self.before_iteration(directions);
        self.builder.kernel(Work::Copy(copies));
        let gathers = self.schedule.chunks[chunk].gathers;
        gathers.then(|| self.builder.exchange(traffic.exchange(&traffic.gather, Round::ONLY)))
    }

    /// The jobs of this list that this rank owns, by class.
    fn classes(&self, list: &[usize]) -> Vec<ClassJobs<'a>> {
        let Schedule { request, jobs, .. } = self.schedule;
        let (mut classes, mut positions) = (Vec::new(), HashMap::new());
        for &job in list.iter().filter(|&&job| jobs[job].is_owner(self.rank)) {
            let class = request.class(&jobs[job]);
            let position = *positions.entry(class).or_insert_with(|| {
                classes.push((class, Vec::new()));
                classes.len() - 1
            });
            classes[position].1.push(job);
        }
        classes
    }

    pub(super) fn can_fuse(&self) -> bool {
        let settings = self.schedule.request.settings;
        settings.fused && !settings.calls_function && self.builder.ring().is_none()
    }

    /// Of jobs that need no traffic, iterates those whose passes can be hidden. Returns the others.
    fn iterate_overlapped(&mut self, local: &[usize]) -> Vec<usize> {
        let Schedule { request, jobs, .. } = self.schedule;
        let is_regular = |&job: &usize| {
            let job @ Job { tensor, distribution, .. } = &jobs[job];
            job.is_whole_on(self.rank)
                && distribution.ranks[self.rank].block.is_one_run(&request.tensors[*tensor].shape)
                && request.irregular.binary_search(tensor).is_err()
        };
        let mut classes = self.classes(local);
        // Small classes gain more from mixing, so they are left for `iterate`.
        let mixed = self.take_mixes(&mut classes).into_iter().flatten().flat_map(|it| it.1);
        let mut others = Vec::from_iter(mixed);
        for (_, jobs) in &mut classes {
            others.extend(jobs.extract_if(.., |job| !is_regular(job)));
        }
        classes.retain(|(_, jobs)| !jobs.is_empty());
        let batches = overlap::batches(classes, self.budget_bytes, &mut others);
        if batches.len() < 2 || !self.can_fuse() {
            return local.into();
        }

        let laid_out = overlap::lay_out(&mut self.builder, &batches);
        let traffic = &Traffic::new(jobs, self.rank, Vec::new());
        for (step, overlaps) in overlap::steps(batches.len()) {
            self.builder.overlaps = overlaps;
            match step {
                BatchStep::Prepare(i) => self.prepare(&laid_out[i], &batches[i].1, traffic),
                BatchStep::Iterate(i) => laid_out[i].iterate(&mut self.builder, None),
                BatchStep::Finish(i) => {
                    // `passes.cuh` has no stages.
                    let (batch, members) = (&laid_out[i], &batches[i].1);
                    self.builder.overlaps = false;
                    let room = (batch.spare, Some(batch.beside_u()));
                    let tables = self.stages(|at| batch.u(at), room, members, traffic);
                    self.builder.overlaps = overlaps;
                    self.distribute(|at| batch.u(at), &tables, members, traffic)
                }
            }
        }
        others
    }

    /// Iterates the matrices that this rank owns, in batches that fit the workspace.
    fn iterate(&mut self, traffic: &Traffic) {
        let (jobs, budget_bytes) = (&self.schedule.jobs, self.budget_bytes);
        let mut classes = self.classes(&traffic.jobs);
        self.take_mixes(&mut classes).iter().for_each(|mix| self.mix(mix, traffic));
        for (class, alike) in classes {
            let mut done = 0;
            let limit = alike.iter().filter_map(|&job| {
                let (job, ring) = (&jobs[job], self.builder.ring()?);
                Some(ring.batch_limit(job.tensor, job.shard_of(self.rank)?.elements.len()))
            });
            let limit = limit.min().unwrap_or(usize::MAX);
            for size in class.batch_sizes(alike.len(), budget_bytes, limit) {
                self.batch(class, &alike[done..done + size], traffic);
                done += size;
            }
        }
    }

    fn batch(&mut self, class: JobClass, members: &[usize], traffic: &Traffic) {
        let settings = self.schedule.request.settings;
        if !class.pieces.is_empty() {
            self.assemble(|at| (pieces::stored(&class, at, DType::Bf16), None), members, traffic);
            pieces::iterate(&mut self.builder, &class, members.len(), settings);
            let u = |at| pieces::stored(&class, at, class.whole.iteration.operand);
            let spare = members.len() * class.stored_len() * HALF_BYTES;
            let tables = self.stages(u, (spare, None), members, traffic);
            return self.distribute(u, &tables, members, traffic);
        }
        let batch = Batch::new(&mut self.builder, class.whole, members.len(), 0);
        if settings.calls_function {
            self.assemble(|at| (batch.direction(at), None), members, traffic);
            batch.call_function(&mut self.builder);
        } else {
            if !self.prepare_unassembled(&batch, members, traffic) {
                self.prepare(&batch, members, traffic);
            }
            batch.iterate(&mut self.builder, None);
        }
        let tables = self.stages(|at| batch.u(at), (batch.spare, None), members, traffic);
        self.distribute(|at| batch.u(at), &tables, members, traffic);
    }

    /// Takes each matrix as far as X.
    fn prepare(&mut self, batch: &Batch, members: &[usize], traffic: &Traffic) {
        self.assemble(|at| (batch.direction(at), Some(batch.sums(at))), members, traffic);
        let sources = batch.directions().filter(|_| self.schedule.request.settings.fused);
        batch.normalise(&mut self.builder, |at| batch.direction(at), sources);
    }

    /// Puts each matrix's d together. `target` says where, and where any block sums go.
    pub(super) fn assemble(
        &mut self,
        target: impl Fn(usize) -> (Place, Option<usize>),
        members: &[usize],
        traffic: &Traffic,
    ) {
        let (mut directions, mut copies, mut unsummed) = (Vec::new(), Vec::new(), Vec::new());
        for (position, &index) in members.iter().enumerate() {
            let job = &self.schedule.jobs[index];
            let ((d, mut sums), count) = (target(position), job.matrix().len());

            // If others gather this rank's shard too, its d is already in the send buffer.
            let sent = traffic.gather[SENT].of(index).next();
            if let (Some(shard), None) = (job.shard_of(self.rank), sent) {
                for (elements, direction) in self.places(job, shard, d) {
                    let sums = sums.take_if(|_| elements.len() == count);
                    let span = Span::new(job.tensor, elements);
                    directions.push(Direction { span, target: Some(direction), sums });
                }
            }
            let received = traffic.gather[RECEIVED].of(index).map(|parcel| (RECEIVED, parcel));
            for (side, (shard, offset)) in received.chain(sent.map(|parcel| (SENT, parcel))) {
                for (elements, target) in self.places(job, shard, d) {
                    let offset = offset + elements.start - shard.elements.start;
                    let source = traffic.place(side, DType::Bf16, offset);
                    copies.push(Move { source, target, count: elements.len() });
                }
            }
            unsummed.extend(sums.map(|sums| SumSquares { source: d, count, sums }));
        }
        self.before_iteration(directions);
        self.builder.kernel(Work::Copy(copies));
        self.builder.kernel(Work::SumSquares(unsummed));
    }

    /// Updates this rank's own shard of each matrix, and packs U for the other holders.
    pub(super) fn distribute(
        &mut self,
        u: impl Fn(usize) -> Place,
        tables: &[Option<FactorTable>],
        members: &[usize],
        traffic: &Traffic,
    ) {
        let (mut updates, mut copies) = (Vec::new(), Vec::new());
        for (position, &index) in members.iter().enumerate() {
            let job = &self.schedule.jobs[index];
            if let Some(shard) = job.shard_of(self.rank) {
                let own = self.places(job, shard, u(position)).into_iter();
                updates.extend(own.flat_map(|(elements, source)| {
                    self.updates(job, elements, source, tables[position])
                }));
            }
            for (shard, offset) in traffic.scatter[SENT].of(index) {
                for (elements, source) in self.places(job, shard, u(position)) {
                    let offset = offset + elements.start - shard.elements.start;
                    let target = traffic.place(SENT, self.operand(job), offset);
                    copies.push(Move { source, target, count: elements.len() });
                }
            }
        }
        self.builder.kernel(Work::Copy(copies));
        self.after_iteration(updates);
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
            let updates = arrivals.flat_map(|(index, elements, offset)| {
                let job = &self.schedule.jobs[index];
                let table = traffic.factors.of(RECEIVED, index, DType::F32).next();
                let source = traffic.place(RECEIVED, self.operand(job), offset);
                self.updates(job, elements, source, table.map(|(_, at)| job.factor_table(at)))
            });
            let updates = updates.collect();
            self.builder.await_exchange(scatter);
            self.after_iteration(updates);
            scatter = self.scatter(traffic, Round { index: index + 1, count });
        }
    }

    fn updates(
        &self,
        job: &Job,
        elements: Range<usize>,
        source: Place,
        factors: Option<FactorTable>,
    ) -> Vec<Orthogonalized> {
        let (spec, first) = (&self.schedule.request.tensors[job.tensor], elements.start);
        let update = |(run, scale): (Range<usize>, f64)| {
            let source = source.skip(run.start - first);
            Orthogonalized { span: Span::new(job.tensor, run), source, scale, factors }
        };
        pieces::by_scale(job, spec, self.rank, elements).into_iter().map(update).collect()
    }

    pub(super) fn before_iteration(&mut self, shards: Vec<Direction>) {
        self.by_rule(shards, |shard| shard.span.tensor, |rule| rule.before_iteration);
    }

    fn after_iteration(&mut self, shards: Vec<Orthogonalized>) {
        self.by_rule(shards, |shard| shard.span.tensor, |rule| rule.after_iteration);
    }

    /// Gives each rule the shards of its own tensors, and adds the kernels that it asks for.
    fn by_rule<T>(
        &mut self,
        mut shards: Vec<T>,
        tensor_of: fn(&T) -> usize,
        phase: fn(&Rule) -> Phase<T>,
    ) {
        let tensors = self.schedule.request.tensors;
        for rule in rule::ALL {
            let own =
                shards.extract_if(.., |shard| std::ptr::eq(tensors[tensor_of(shard)].rule, rule));
            phase(rule)(own.collect()).into_iter().for_each(|work| self.builder.kernel(work));
        }
    }

    fn operand(&self, job: &Job) -> DType {
        self.schedule.request.tensors[job.tensor].iteration.operand
    }

    /// This rank's elements of every wanted tensor that has a gradient.
    fn whole_blocks(&self, wanted: impl Fn(usize) -> bool) -> impl Iterator<Item = Span> {
        let Schedule { request, distributions, .. } = self.schedule;
        let tensors = (0..distributions.len()).filter(move |&t| request.present[t] && wanted(t));
        tensors
            .flat_map(|tensor| spans(tensor, 0..distributions[tensor].ranks[self.rank].block.len()))
    }

    fn clip(&mut self) {
        let Schedule { request, distributions, .. } = self.schedule;
        let mut items = Vec::new();
        let heads = request.clip.iter().enumerate();
        for (factor, head) in heads.filter(|(_, head)| request.present[head.tensor]) {
            let shape = &request.tensors[head.tensor].shape;
            let row_len: usize = shape[1..].iter().product();
            let block = &distributions[head.tensor].ranks[self.rank].block;
            let elements = block.local(shape, head.rows.start * row_len..head.rows.end * row_len);
            items.extend(spans(head.tensor, elements).map(|span| ClipRows { span, factor }));
        }
        self.builder.kernel(Work::QkClip(items));
    }
}
