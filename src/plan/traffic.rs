//! One rank's share in one chunk: its messages, and the two buffers that they pass through.

use super::chunks::{Chunk, Pipeline};
use super::graph::{HALF_BYTES, reserve};
use super::job::Job;
use super::sections::{Parcel, Round, Sections};
use crate::DType;
use crate::op::{Arena, Messages, Place, Slot};

/// Indices into the pairs of [`Traffic`].
pub(super) const SENT: usize = 0;
pub(super) const RECEIVED: usize = 1;

pub(super) struct Traffic<'a> {
    pub jobs: Vec<usize>,
    pub gather: [Sections<'a>; 2],
    pub scatter: [Sections<'a>; 2],
    /// The elements of the exchange arena where its buffers start. Both exchanges use them: the first
    /// is over before U is written, and d has been read before the second starts.
    buffers: [usize; 2],
}

impl<'a> Traffic<'a> {
    /// `jobs` are indices into `all`.
    pub fn new(all: &'a [Job], rank: usize, jobs: Vec<usize>) -> Self {
        let [mut gather, mut scatter] = [(); 2].map(|()| [Vec::new(), Vec::new()]);
        for &index in &jobs {
            let (job, parcel) = (&all[index], |shard| Parcel { job: index, shard });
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
        let [gather, scatter] =
            [gather, scatter].map(|sides| sides.map(|list| Sections::new(all, list)));
        Self { jobs, gather, scatter, buffers: [0, 0] }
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
