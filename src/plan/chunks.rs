//! Cuts the matrices that travel into chunks. Each chunk is one gather and one scatter.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use super::HALF_BYTES;
use super::schedule::{Job, Request};

#[derive(Default)]
pub(super) struct Chunk {
    pub jobs: Vec<usize>,
    /// Whether any rank sends anything in that exchange. If none does, all leave it out.
    pub gathers: bool,
    pub scatters: bool,
}

/// How far gathers run ahead, and how much a chunk may carry.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    pub warmup: usize,
    /// Elements in each of a chunk's two buffers.
    share: usize,
}

impl Ring {
    /// Exchanges get half of the workspace, or less if the largest matrix needs the rest. The
    /// default warm-up is 1, unless the largest matrices would then not fit.
    pub fn new(request: &Request, jobs: &[Job], travelling: &[usize]) -> Self {
        let scratch_bytes = request.settings.scratch_bytes();
        let batch_bytes = jobs.iter().map(|job| request.kind(job).bytes()).max().unwrap_or(0);
        let free_bytes = scratch_bytes.saturating_sub(batch_bytes);
        let largest = travelling.iter().map(|&job| jobs[job].matrix().len()).max().unwrap_or(0);
        let in_each_buffer =
            |bytes: usize, warmup| bytes / Self { warmup, share: 0 }.len() / 2 / HALF_BYTES;
        let affordable = usize::from(largest <= in_each_buffer(free_bytes, 1));
        let warmup = request.settings.warmup_step.unwrap_or(affordable);
        Self { warmup, share: in_each_buffer(free_bytes.min(scratch_bytes / 2), warmup) }
    }

    /// Chunks that hold buffers at once: those gathered ahead, one iterated and one scattered.
    pub fn len(self) -> usize {
        self.warmup.saturating_add(2)
    }
}

pub(super) fn cut(
    request: &Request,
    jobs: &[Job],
    mut travelling: Vec<usize>,
    ring: Ring,
) -> Vec<Chunk> {
    let patterns = replica_patterns(jobs);
    // Every owner's first matrix comes before any owner's second, so that chunks keep all ranks busy.
    travelling.sort_by_cached_key(|&job| Reverse(request.kind(&jobs[job]).cost()));
    let mut taken = HashMap::new();
    let mut turns = vec![0; jobs.len()];
    for &job in &travelling {
        let taken = taken.entry((patterns[job], jobs[job].owners[0])).or_insert(0);
        (turns[job], *taken) = (*taken, *taken + 1);
    }
    travelling.sort_by_key(|&job| (patterns[job], turns[job]));

    let lists = match request.settings.chunk_size {
        Some(size) => travelling.chunks(size).map(<[usize]>::to_vec).collect(),
        None => {
            let alike = travelling.chunk_by(|&a, &b| patterns[a] == patterns[b]);
            alike.flat_map(|alike| fill(request, jobs, alike, ring.share)).collect::<Vec<_>>()
        }
    };
    let chunk = |list: Vec<usize>| Chunk {
        gathers: list.iter().any(|&job| jobs[job].is_gathered()),
        scatters: list.iter().any(|&job| jobs[job].is_scattered()),
        jobs: list,
    };
    lists.into_iter().map(chunk).collect()
}

/// Numbers the ways in which tensors pair ranks up as copies of each other. Within one pattern,
/// copies receive identical messages, which are stored once. That is what `fill` counts on.
fn replica_patterns(jobs: &[Job]) -> Vec<usize> {
    let (mut of_holding, mut numbers) = (HashMap::new(), HashMap::new());
    let pattern = |job: &Job| {
        *of_holding.entry(Arc::as_ptr(&job.holding)).or_insert_with(|| {
            let mut first_with_piece = HashMap::new();
            let holders = job.holding.ranks.iter().enumerate();
            let twins =
                holders.map(|(rank, holder)| *first_with_piece.entry(holder.piece).or_insert(rank));
            let next = numbers.len();
            *numbers.entry(twins.collect::<Vec<usize>>()).or_insert(next)
        })
    };
    jobs.iter().map(pattern).collect()
}

/// Takes jobs in order for as long as no rank has more than `share` elements as an owner, or as a
/// holder of others' matrices. A larger matrix is its owner's only one in the chunk, and holders may
/// then have as much, so that every rank can be given one.
fn fill(request: &Request, jobs: &[Job], order: &[usize], share: usize) -> Vec<Vec<usize>> {
    const OWNED: usize = 0;
    const HELD: usize = 1;
    let mut lists: Vec<Vec<usize>> = Vec::new();
    let (mut elements, mut largest) = (vec![[0, 0]; request.world_size], 0);
    for &index in order {
        let (job, len) = (&jobs[index], jobs[index].matrix().len());
        let owned = job.owners.iter().map(|&owner| (owner, OWNED, len));
        let travels = job.parts().iter().filter(|part| *job.owners != [part.rank]);
        let needs = owned.chain(travels.map(|part| (part.rank, HELD, part.elements.len())));
        largest = len.max(largest);
        let limits = [share.max(len), share.max(largest)];
        let fits =
            needs.clone().all(|(rank, side, count)| elements[rank][side] + count <= limits[side]);
        match lists.last_mut() {
            Some(list) if fits => list.push(index),
            _ => {
                lists.push(vec![index]);
                elements.fill([0, 0]);
                largest = len;
            }
        }
        needs.for_each(|(rank, side, count)| elements[rank][side] += count);
    }
    lists
}
