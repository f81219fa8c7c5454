//! One rank's share in one chunk: its messages, and the two buffers that they pass through.

use super::chunks::{Chunk, Pipeline};
use super::distribution::Shard;
use super::graph::{HALF_BYTES, reserve};
use super::job::Job;
use super::sections::{Parcel, Round, Sections};
use crate::DType;
use crate::op::{Arena, Messages, PAIR_BYTES, Place, Slot};

/// Indices into the pairs of [`Traffic`].
pub(super) const SENT: usize = 0;
pub(super) const RECEIVED: usize = 1;

pub(super) struct Traffic<'a> {
    pub jobs: Vec<usize>,
    pub gather: [Sections<'a>; 2],
    pub scatter: [Sections<'a>; 2],
    /// For stages that see the weights: those on their way to owners, and the factor tables from there.
    pub weights: Side<'a>,
    pub factors: Side<'a>,
    /// The elements of the exchange arena where its buffers start. Both exchanges use them: the first
    /// is over before U is written, and d has been read before the second starts.
    buffers: [usize; 2],
}

impl<'a> Traffic<'a> {
    /// `jobs` are indices into `all`.
    pub fn new(all: &'a [Job], rank: usize, jobs: Vec<usize>) -> Self {
        let [mut gather, mut scatter] = [(); 2].map(|()| [Vec::new(), Vec::new()]);
        for &index in &jobs {
            let job = &all[index];
            let parcel = |shard: &'a Shard| Parcel { job: index, shard, len: shard.elements.len() };
            if let Some(shard) = job.shard_of(rank) {
                gather[SENT].extend(job.gatherers(rank).map(|owner| (owner, parcel(shard))));
                scatter[RECEIVED].extend(job.supplier(rank).map(|owner| (owner, parcel(shard))));
            }
            if job.is_owner(rank) {
                gather[RECEIVED]
                    .extend(job.gathered_by(rank).map(|shard| (shard.rank, parcel(shard))));
                let supplied =
                    job.shards().iter().filter(|shard| job.supplier(shard.rank) == Some(rank));
                scatter[SENT].extend(supplied.map(|shard| (shard.rank, parcel(shard))));
            }
        }
        // An owner with no shard has nothing to update, so it needs no weights.
        let weights = Side::like(all, &gather, |side, peer, Parcel { job, shard, .. }| {
            let (job, owner) = (&all[job], if side == SENT { peer } else { rank });
            job.shard_of(owner)?;
            Some(job.gathered_weights()?.bytes() * shard.elements.len())
        });
        let factors = Side::like(all, &scatter, |_, _, Parcel { job, .. }| {
            all[job].seen.map(|_| all[job].factor_pairs() * PAIR_BYTES)
        });
        let [gather, scatter] =
            [gather, scatter].map(|sides| sides.map(|list| Sections::new(all, list)));
        Self { jobs, gather, scatter, weights, factors, buffers: [0, 0] }
    }

    /// For every chunk, with the bytes that their buffers take.
    /// `shared` lists the rank's jobs, as (chunk, job).
    pub fn of_chunks(
        jobs: &'a [Job],
        chunks: &[Chunk],
        pipeline: Pipeline,
        rank: usize,
        shared: &[(u32, u32)],
    ) -> (Vec<Self>, usize) {
        let mut cursor = 0;
        let mut lists = vec![Vec::new(); chunks.len()];
        shared.iter().for_each(|&(chunk, job)| lists[chunk as usize].push(job as usize));
        let mut all: Vec<Self> =
            lists.into_iter().map(|list| Self::new(jobs, rank, list)).collect();

        for first in 0..pipeline.len().min(chunks.len()) {
            let sharing = (first..chunks.len()).step_by(pipeline.len());
            for side in [SENT, RECEIVED] {
                let lens = sharing.clone().map(|i| all[i].buffer_len(side, chunks[i].scatters));
                let start = reserve(&mut cursor, lens.max().unwrap_or(0) * HALF_BYTES);
                sharing.clone().for_each(|chunk| all[chunk].buffers[side] = start / HALF_BYTES);
            }
            let start = cursor;
            for chunk in sharing {
                let Self { weights, factors, .. } = &mut all[chunk];
                cursor = cursor.max(factors.lay_out(weights.lay_out(start)));
            }
        }
        (all, cursor)
    }

    /// All that is sent is packed at once. What is received comes a round at a time.
    fn buffer_len(&self, side: usize, scatters: usize) -> usize {
        let rounds = if side == SENT { 1 } else { scatters.max(1) };
        self.gather[side].round_len(1).max(self.scatter[side].round_len(rounds))
    }

    /// One round of the gather or of the scatter.
    pub fn exchange(&self, sections: &[Sections; 2], round: Round) -> Messages {
        let sends = sections[SENT].sends(self.buffers[SENT], round);
        Messages { sends, receives: sections[RECEIVED].receives(self.buffers[RECEIVED], round) }
    }

    pub fn place(&self, side: usize, dtype: DType, offset: usize) -> Place {
        Place::consecutive(Slot::Workspace(Arena::Exchange, dtype), self.buffers[side] + offset)
    }
}

/// Each parcel, with the peer that it goes to or comes from.
type Addressed<'a> = Vec<(usize, Parcel<'a>)>;

/// An exchange of something other than d or U. It has buffers of its own, and one round.
pub(super) struct Side<'a> {
    sections: [Sections<'a>; 2],
    /// As [`Traffic::buffers`].
    buffers: [usize; 2],
}

impl<'a> Side<'a> {
    /// Between the same ranks as another exchange. `bytes` says what goes with each of its parcels.
    fn like(
        jobs: &[Job],
        other: &[Addressed<'a>; 2],
        bytes: impl Fn(usize, usize, Parcel) -> Option<usize>,
    ) -> Self {
        let sections = [SENT, RECEIVED].map(|side| {
            let resized = other[side].iter().filter_map(|&(peer, parcel)| {
                // Any parcel may be followed by one of f32.
                let len =
                    bytes(side, peer, parcel)?.next_multiple_of(size_of::<f32>()) / HALF_BYTES;
                Some((peer, Parcel { len, ..parcel }))
            });
            Sections::new(jobs, resized.collect())
        });
        Self { sections, buffers: [0, 0] }
    }

    /// The new values of a line's state, from owners to the other ranks that keep them. Nothing else
    /// is in the arena by then. Also returns the bytes that it takes there.
    pub fn of_line_state(jobs: &'a [Job], rank: usize, kept: &[u32]) -> (Self, usize) {
        let mut addressed = [Vec::new(), Vec::new()];
        for index in kept.iter().map(|&index| index as usize) {
            let (job, parcel) = (&jobs[index], |shard| Parcel { job: index, shard, len: 0 });
            let keepers = if job.is_owner(rank) { job.keepers() } else { &[] };
            let supplied = keepers.iter().filter(|keeper| job.supplier(keeper.rank) == Some(rank));
            addressed[SENT].extend(supplied.map(|keeper| (keeper.rank, parcel(keeper))));
            addressed[RECEIVED].extend(job.supplier(rank).zip(job.kept_by(rank).map(parcel)));
        }
        let bytes = |_, _, parcel: Parcel| Some(parcel.shard.elements.len() * size_of::<f32>());
        let mut side = Self::like(jobs, &addressed, bytes);
        let end = side.lay_out(0);
        (side, end)
    }

    /// Puts its buffers from this byte of the arena on, and returns where they end.
    fn lay_out(&mut self, mut cursor: usize) -> usize {
        for (buffer, sections) in self.buffers.iter_mut().zip(&self.sections) {
            let bytes = sections.round_len(1) * HALF_BYTES;
            *buffer = if bytes > 0 { reserve(&mut cursor, bytes) / HALF_BYTES } else { 0 };
        }
        cursor
    }

    pub fn exchange(&self) -> Messages {
        let ([sent, received], round) = (&self.sections, Round::ONLY);
        let sends = sent.sends(self.buffers[SENT], round);
        Messages { sends, receives: received.receives(self.buffers[RECEIVED], round) }
    }

    /// The parcels of one job that are stored on one side, each with its place.
    pub fn of(
        &self,
        side: usize,
        job: usize,
        dtype: DType,
    ) -> impl Iterator<Item = (&'a Shard, Place)> {
        self.sections[side].of(job).map(move |(shard, offset)| {
            let start = (self.buffers[side] + offset) * HALF_BYTES / dtype.bytes();
            (shard, Place::consecutive(Slot::Workspace(Arena::Exchange, dtype), start))
        })
    }
}
