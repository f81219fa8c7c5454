//! Cuts the matrices that travel into chunks. Each chunk is one gather and one scatter.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::graph::HALF_BYTES;
use super::job::Job;
use super::request::Request;
use crate::DType;

#[derive(Default)]
pub(super) struct Chunk {
    pub jobs: Vec<usize>,
    /// Whether any rank sends anything in the gather. If none does, all leave it out.
    pub gathers: bool,
    /// The rounds of the scatter. Replicas receive all of each other's results, which is many
    /// times what one owner has, so they take it a bufferful at a time.
    pub scatters: usize,
    /// Whether weights go to owners before the gather, and factor tables come back before the scatter.
    pub gathers_weights: bool,
    pub scatters_factors: bool,
}

/// How many chunks are in flight, and how much each may carry.
#[derive(Clone, Copy)]
pub(super) struct Pipeline {
    /// Chunks gathered ahead of the one being iterated.
    pub warmup: usize,
    /// 1 if a chunk's update waits until the next is iterated, so that its scatter is hidden.
    pub lag: usize,
    /// Elements in each of a chunk's two buffers.
    share: usize,
}

impl Pipeline {
    /// Exchanges get half of the workspace, or less if the largest matrix needs the rest. If the
    /// largest matrices do not fit with everything overlapped, overlap gives way.
    pub fn new(request: &Request, jobs: &[Job], travelling: &[usize]) -> Self {
        let scratch_bytes = request.settings.scratch_bytes();
        let batch_bytes = jobs.iter().map(|job| request.class(job).bytes()).max().unwrap_or(0);
        let free_bytes = scratch_bytes.saturating_sub(batch_bytes);
        let largest = travelling.iter().map(|&job| jobs[job].matrix().len()).max().unwrap_or(1);
        // Weights that travel with d make a chunk that much larger.
        let weights = travelling.iter().filter_map(|&job| jobs[job].gathered_weights());
        let element_bytes = HALF_BYTES + weights.map(DType::bytes).max().unwrap_or(0);
        let affordable = free_bytes / (2 * largest * element_bytes);
        let warmup = request.settings.warmup_step.unwrap_or(usize::from(affordable >= 3));
        let pipeline = Self { warmup, lag: usize::from(affordable >= 2), share: 0 };
        let share = free_bytes.min(scratch_bytes / 2) / pipeline.len() / 2 / element_bytes;
        Self { share, ..pipeline }
    }

    /// Chunks that hold buffers at once.
    pub fn len(self) -> usize {
        self.warmup.saturating_add(1 + self.lag)
    }
}

pub(super) fn cut(
    request: &Request,
    jobs: &[Job],
    mut travelling: Vec<usize>,
    pipeline: Pipeline,
) -> Vec<Chunk> {
    let patterns = replica_patterns(jobs);
    // Every owner's first matrix comes before any owner's second, so that chunks keep all ranks busy.
    travelling.sort_by_cached_key(|&job| request.class(&jobs[job]).order());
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
            alike
                .flat_map(|alike| fill_evenly(request, jobs, alike, pipeline.share))
                .collect::<Vec<_>>()
        }
    };
    let chunk = |list: Vec<usize>| Chunk {
        gathers: list.iter().any(|&job| jobs[job].is_gathered()),
        scatters: scatter_rounds(request, jobs, &list, pipeline.share),
        gathers_weights: list.iter().any(|&job| jobs[job].gathered_weights().is_some()),
        scatters_factors: list
            .iter()
            .any(|&job| jobs[job].seen.is_some() && jobs[job].is_scattered()),
        jobs: list,
    };
    lists.into_iter().map(chunk).collect()
}

/// The fewest in which no rank receives more than a buffer holds.
fn scatter_rounds(request: &Request, jobs: &[Job], list: &[usize], share: usize) -> usize {
    let (mut received, mut limit) = (vec![0; request.world_size], share.max(1));
    for job in list.iter().map(|&job| &jobs[job]) {
        limit = limit.max(job.matrix().len());
        for shard in job.shards().iter().filter(|shard| !job.is_owner(shard.rank)) {
            received[shard.rank] += shard.elements.len();
        }
    }
    received.into_iter().max().unwrap_or(0).div_ceil(limit)
}

/// Numbers the ways in which tensors pair ranks up as copies of each other. Within one pattern,
/// copies receive identical messages, which are stored once. That is what `fill` counts on.
fn replica_patterns(jobs: &[Job]) -> Vec<usize> {
    let (mut of_distribution, mut numbers) = (HashMap::new(), HashMap::new());
    let pattern = |job: &Job| {
        *of_distribution.entry(Arc::as_ptr(&job.distribution)).or_insert_with(|| {
            let mut first_at = HashMap::new();
            let holders = job.distribution.ranks.iter().enumerate();
            let twins =
                holders.map(|(rank, holder)| *first_at.entry(holder.position).or_insert(rank));
            let next = numbers.len();
            *numbers.entry(twins.collect::<Vec<usize>>()).or_insert(next)
        })
    };
    jobs.iter().map(pattern).collect()
}

/// A class of matrices that needs several chunks gets chunks of its own, all about as full. That makes
/// for large batches, and none that is a lone matrix left over.
fn fill_evenly(request: &Request, jobs: &[Job], order: &[usize], share: usize) -> Vec<Vec<usize>> {
    let fill = |order: &[usize]| fill(request, jobs, order, share);
    let (mut lists, mut small) = (Vec::new(), Vec::new());
    for class in order.chunk_by(|&a, &b| request.class(&jobs[a]) == request.class(&jobs[b])) {
        let chunks = fill(class).len();
        if chunks == 1 {
            small.extend(class);
            continue;
        }
        let owners: HashSet<usize> = class.iter().map(|&job| jobs[job].owners[0]).collect();
        let size = class.len().div_ceil(chunks).next_multiple_of(owners.len());
        lists.extend(fill(&std::mem::take(&mut small)));
        lists.extend(class.chunks(size).flat_map(fill));
    }
    lists.into_iter().chain(fill(&small)).collect()
}

/// Takes jobs in order for as long as no rank moves more than `share` elements as an owner, or as a
/// sender in the gather. A larger matrix is its owner's only one in the chunk, and senders may
/// then have as much, so that every rank can be given one.
fn fill(request: &Request, jobs: &[Job], order: &[usize], share: usize) -> Vec<Vec<usize>> {
    const OWNED: usize = 0;
    const SENT: usize = 1;
    let mut lists: Vec<Vec<usize>> = Vec::new();
    let (mut elements, mut largest) = (vec![[0, 0]; request.world_size], 0);
    for &index in order {
        let (job, len) = (&jobs[index], jobs[index].matrix().len());
        let moved = job.travelling_len();
        let owned = job.owners.iter().map(|&owner| (owner, OWNED, moved));
        let travels =
            job.shards().iter().filter(|shard| job.gatherers(shard.rank).next().is_some());
        let needs = owned.chain(travels.map(|shard| (shard.rank, SENT, shard.elements.len())));
        largest = len.max(largest);
        let limits = [share.max(moved), share.max(largest)];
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
