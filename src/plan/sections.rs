//! Lays out what one rank sends or receives in one exchange: a section of parts for each peer.

use std::collections::HashMap;
use std::ops::Range;

use super::holding::Part;
use super::schedule::Job;
use super::{HALF_BYTES, Message};

/// Sections start on a whole vector of the kernels' loads. Parts follow each other with no gaps.
const SECTION_ALIGNMENT: usize = 8;

/// One rank's part of one job.
#[derive(Clone, Copy)]
pub(super) struct Parcel<'a> {
    pub job: usize,
    pub part: &'a Part,
}

/// All offsets are in 16-bit elements from the start of a buffer.
pub(super) struct Sections<'a> {
    peers: Vec<(usize, Range<usize>)>,
    /// Each parcel that is stored, with its offset, in job order.
    parcels: Vec<(Parcel<'a>, usize)>,
    pub len: usize,
}

impl<'a> Sections<'a> {
    /// Both ends of a message list its parcels in the chunk's order, so they agree on its layout.
    /// Peers that get the same elements, as replicas do, share one section.
    pub fn new(jobs: &[Job], mut addressed: Vec<(usize, Parcel<'a>)>) -> Self {
        addressed.sort_by_key(|&(peer, _)| peer);
        let mut sections = Self { peers: Vec::new(), parcels: Vec::new(), len: 0 };
        let mut stored = HashMap::new();
        for list in addressed.chunk_by(|a, b| a.0 == b.0) {
            let contents = list
                .iter()
                .map(|(_, Parcel { job, part })| (*job, jobs[*job].holding.ranks[part.rank].piece));
            let section = stored.entry(contents.collect::<Vec<_>>()).or_insert_with(|| {
                let start = sections.len.next_multiple_of(SECTION_ALIGNMENT);
                sections.len = start;
                for &(_, parcel) in list {
                    sections.parcels.push((parcel, sections.len));
                    sections.len += parcel.part.elements.len();
                }
                start..sections.len
            });
            sections.peers.push((list[0].0, section.clone()));
        }
        sections.parcels.sort_by_key(|(parcel, _)| parcel.job);
        sections
    }

    /// The stored parts of one job, each with its offset.
    pub fn of(&self, job: usize) -> impl Iterator<Item = (&'a Part, usize)> {
        let first = self.parcels.partition_point(|(parcel, _)| parcel.job < job);
        let own = self.parcels[first..].iter().take_while(move |(parcel, _)| parcel.job == job);
        own.map(|&(parcel, offset)| (parcel.part, offset))
    }

    /// The messages, once the buffer is at this element of the workspace.
    pub fn messages(&self, buffer: usize) -> Vec<Message> {
        let bytes = |offset: usize| (buffer + offset) * HALF_BYTES;
        let message = |(peer, range): &(usize, Range<usize>)| Message {
            peer: *peer,
            bytes: bytes(range.start)..bytes(range.end),
        };
        self.peers.iter().map(message).collect()
    }
}
