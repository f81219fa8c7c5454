//! Lays out what one rank sends or receives in one exchange: a section of shards for each peer.

use std::collections::HashMap;
use std::ops::Range;

use super::distribution::Shard;
use super::graph::HALF_BYTES;
use super::job::Job;
use crate::op::Message;

/// Sections start on a whole vector of the kernels' loads. Shards follow each other with no gaps.
const SECTION_ALIGNMENT: usize = 8;

/// One rank's shard of one job.
#[derive(Clone, Copy)]
pub(super) struct Parcel<'a> {
    pub job: usize,
    pub shard: &'a Shard,
    /// What travels for it, in 16-bit elements.
    pub len: usize,
}

/// One of the all-to-alls that an exchange is cut into. Each carries the same share of every
/// section, so that all links are busy in all of them.
#[derive(Clone, Copy)]
pub(super) struct Round {
    pub index: usize,
    pub count: usize,
}

impl Round {
    pub const ONLY: Self = Self { index: 0, count: 1 };
}

/// All offsets are in 16-bit elements from the start of a buffer.
pub(super) struct Sections<'a> {
    peers: Vec<(usize, Range<usize>)>,
    /// Each parcel that is stored, with its offset, in job order.
    parcels: Vec<(Parcel<'a>, usize)>,
    len: usize,
}

impl<'a> Sections<'a> {
    /// Both ends of a message list its parcels in the chunk's order, so they agree on its layout.
    /// Peers that get the same elements, as replicas do, share one section.
    pub fn new(jobs: &[Job], mut addressed: Vec<(usize, Parcel<'a>)>) -> Self {
        addressed.sort_by_key(|&(peer, _)| peer);
        let mut sections = Self { peers: Vec::new(), parcels: Vec::new(), len: 0 };
        let lists = addressed.chunk_by(|a, b| a.0 == b.0);
        let mut stored = HashMap::with_capacity(lists.clone().count());
        for list in lists {
            // Flat, so that it is hashed in one pass.
            let contents = list.iter().flat_map(|(_, Parcel { job, shard, .. })| {
                [*job, jobs[*job].distribution.ranks[shard.rank].position]
            });
            let section = stored.entry(contents.collect::<Vec<_>>()).or_insert_with(|| {
                let start = sections.len.next_multiple_of(SECTION_ALIGNMENT);
                sections.len = start;
                for &(_, parcel) in list {
                    sections.parcels.push((parcel, sections.len));
                    sections.len += parcel.len;
                }
                start..sections.len
            });
            sections.peers.push((list[0].0, section.clone()));
        }
        sections.parcels.sort_by_key(|(parcel, _)| parcel.job);
        sections
    }

    /// The stored shards of one job, each with its offset.
    pub fn of(&self, job: usize) -> impl Iterator<Item = (&'a Shard, usize)> {
        let first = self.parcels.partition_point(|(parcel, _)| parcel.job < job);
        let own = self.parcels[first..].iter().take_while(move |(parcel, _)| parcel.job == job);
        own.map(|&(parcel, offset)| (parcel.shard, offset))
    }

    /// Each peer, the slice of its section in this round, and where that is once the round's slices
    /// are packed together. Received sections are never shared, so an only round moves none of them.
    fn slices(&self, round: Round) -> impl Iterator<Item = (usize, Range<usize>, usize)> {
        let mut packed_len: usize = 0;
        self.peers.iter().map(move |(peer, section)| {
            let step = section.len().div_ceil(round.count).next_multiple_of(SECTION_ALIGNMENT);
            let [start, end] = [round.index, round.index + 1]
                .map(|index| section.end.min(section.start + index * step));
            let packed = packed_len.next_multiple_of(SECTION_ALIGNMENT);
            packed_len = packed + end - start;
            (*peer, start..end, packed)
        })
    }

    /// The room that the largest of this many rounds needs.
    pub fn round_len(&self, count: usize) -> usize {
        let ends =
            self.slices(Round { index: 0, count }).map(|(_, slice, packed)| packed + slice.len());
        ends.last().unwrap_or(0).min(self.len)
    }

    /// Slices of the sections, which lie from this element of the arena on.
    pub fn sends(&self, buffer: usize, round: Round) -> Vec<Message> {
        let slices = self.slices(round);
        slices.filter_map(|(peer, own, _)| message(peer, buffer + own.start, own.len())).collect()
    }

    /// The same slices, packed from this element of the arena on.
    pub fn receives(&self, buffer: usize, round: Round) -> Vec<Message> {
        let slices = self.slices(round);
        slices.filter_map(|(peer, own, packed)| message(peer, buffer + packed, own.len())).collect()
    }

    /// What a round brings: a job, a run of this rank's block, and its offset in the buffer.
    pub fn arrivals(&self, round: Round) -> impl Iterator<Item = (usize, Range<usize>, usize)> {
        let slices: Vec<_> = self.slices(round).collect();
        self.parcels.iter().filter_map(move |&(Parcel { job, shard, .. }, offset)| {
            let (_, slice, packed) =
                &slices[self.peers.partition_point(|(_, section)| section.end <= offset)];
            let (start, end) =
                (slice.start.max(offset), slice.end.min(offset + shard.elements.len()));
            let in_block = |position: usize| shard.elements.start + position - offset;
            (start < end)
                .then(|| (job, in_block(start)..in_block(end), packed + start - slice.start))
        })
    }
}

fn message(peer: usize, start: usize, len: usize) -> Option<Message> {
    (len > 0).then_some(Message { peer, bytes: start * HALF_BYTES..(start + len) * HALF_BYTES })
}
