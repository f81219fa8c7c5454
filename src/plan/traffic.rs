//! One rank's share in one chunk: its messages, and the two buffers that they pass through.

use super::schedule::Schedule;
use super::sections::{Parcel, Round, Sections};
use super::{Arena, Exchange, HALF_BYTES, Place, Slot, reserve};
use crate::DType;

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
    pub fn new(schedule: &'a Schedule, rank: usize, jobs: Vec<usize>) -> Self {
        let [mut gather, mut scatter] = [(); 2].map(|()| [Vec::new(), Vec::new()]);
        for &index in &jobs {
            let (job, parcel) = (&schedule.jobs[index], |part| Parcel { job: index, part });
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
            [gather, scatter].map(|sides| sides.map(|list| Sections::new(&schedule.jobs, list)));
        Self { jobs, gather, scatter, buffers: [0, 0] }
    }

    /// For every chunk, with the bytes that their ring of buffers takes.
    pub fn of_chunks(schedule: &'a Schedule, rank: usize) -> (Vec<Self>, usize) {
        let mut cursor = 0;
        let Schedule { ring, chunks, shared, .. } = schedule;
        let mut lists = vec![Vec::new(); chunks.len()];
        shared[rank].iter().for_each(|&(chunk, job)| lists[chunk as usize].push(job as usize));
        let mut all: Vec<Self> =
            lists.into_iter().map(|jobs| Self::new(schedule, rank, jobs)).collect();

        for first in 0..ring.len().min(chunks.len()) {
            let sharing = (first..chunks.len()).step_by(ring.len());
            for side in [SENT, RECEIVED] {
                let lens = sharing
                    .clone()
                    .map(|chunk| all[chunk].buffer_len(side, chunks[chunk].scatters));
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
    pub fn exchange(&self, sections: &[Sections; 2], round: Round) -> Exchange {
        Exchange {
            sends: sections[SENT].sends(self.buffers[SENT], round),
            receives: sections[RECEIVED].receives(self.buffers[RECEIVED], round),
        }
    }

    pub fn place(&self, side: usize, dtype: DType, offset: usize) -> Place {
        Place::consecutive(Slot::Workspace(Arena::Exchange, dtype), self.buffers[side] + offset)
    }
}
