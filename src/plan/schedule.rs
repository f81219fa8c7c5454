//! What all ranks agree on without talking: who iterates each matrix, and in which chunk.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use rayon::prelude::*;

use super::chunks::{self, Chunk, Pipeline};
use super::distribution::{Distribution, Shard};
use super::job::Job;
use super::request::Request;
use super::state::StateMap;
use super::traffic::{Side, Traffic};
use crate::{Mode, Result, Sharding};

pub(crate) struct Schedule<'a> {
    pub request: Request<'a>,
    /// For each tensor.
    pub(super) distributions: Vec<Arc<Distribution>>,
    pub(super) jobs: Vec<Job>,
    pub(super) chunks: Vec<Chunk>,
    pub(super) pipeline: Pipeline,
    /// For each rank, the jobs that it does with no traffic.
    pub(super) local: Vec<Vec<u32>>,
    /// For each rank, the other jobs that it has a share in, as (chunk, job), in order.
    pub(super) shared: Vec<Vec<(u32, u32)>>,
    /// For each rank, the jobs whose values of a line's state travel, and that it keeps those of.
    pub(super) kept: Vec<Vec<u32>>,
    /// The most that any rank needs. All take as much, since NCCL registers only equal sizes.
    pub(super) exchange_bytes: usize,
}

impl<'a> Schedule<'a> {
    pub fn new(request: Request<'a>) -> Result<Self> {
        request.check_limits()?;
        let mut distinct = HashMap::new();
        let (mut distributions, mut shards) = (Vec::new(), 0);
        for tensor in request.tensors {
            let extent = tensor.line_state().map(|buffer| buffer.extent);
            let distribution =
                match distinct.entry((&tensor.shape, &tensor.route, &tensor.sharding, extent)) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => entry.insert(Arc::new(Distribution::new(tensor)?)),
                };
            shards += distribution.shard_count();
            Sharding::check_shard_count(shards)?;
            distributions.push(Arc::clone(distribution));
        }

        let everyone: Arc<[usize]> = (0..request.world_size).collect();
        let mut jobs = Vec::new();
        for tensor in (0..distributions.len()).filter(|&tensor| request.present[tensor]) {
            let (distribution, owners) = (&distributions[tensor], || everyone.clone());
            let spec = &request.tensors[tensor];
            let seen = spec.sees_weights().then_some(spec.weight_type);
            let job = |index| Job {
                tensor,
                distribution: distribution.clone(),
                index,
                owners: owners(),
                seen,
            };
            jobs.extend((0..distribution.matrices.len()).map(job));
        }
        if request.settings.mode != Mode::AllGather {
            assign_owners(&request, &mut jobs);
        }

        let mut local = vec![Vec::new(); request.world_size];
        let mut travelling = Vec::new();
        for (index, job) in jobs.iter().enumerate() {
            if job.is_gathered() || job.is_scattered() {
                travelling.push(index);
            } else {
                job.owners.iter().for_each(|&owner| local[owner].push(index as u32));
            }
        }
        let pipeline = Pipeline::new(&request, &jobs, &travelling);
        let chunks = chunks::cut(&request, &jobs, travelling, pipeline);
        let mut shared = vec![Vec::new(); request.world_size];
        for (index, chunk) in chunks.iter().enumerate() {
            for &job in &chunk.jobs {
                jobs[job].ranks().for_each(|rank| shared[rank].push((index as u32, job as u32)));
            }
        }
        let mut kept = vec![Vec::new(); request.world_size];
        for (index, job) in jobs.iter().enumerate() {
            if job.keepers().iter().any(|keeper| !job.is_owner(keeper.rank)) {
                job.keepers().iter().for_each(|keeper| kept[keeper.rank].push(index as u32));
            }
        }
        let needs = (0..request.world_size).into_par_iter().map(|rank| {
            let of_chunks = Traffic::of_chunks(&jobs, &chunks, pipeline, rank, &shared[rank]).1;
            of_chunks.max(Side::of_line_state(&jobs, rank, &kept[rank]).1)
        });
        let exchange_bytes = needs.max().unwrap_or(0);
        Ok(Self {
            request,
            distributions,
            jobs,
            chunks,
            pipeline,
            local,
            shared,
            kept,
            exchange_bytes,
        })
    }

    pub fn state_map(&self, rank: usize) -> StateMap {
        let block = |tensor: usize| self.distributions[tensor].ranks[rank].block.shape();
        StateMap::new(self.request.tensors, rank, block, self.request.settings.offload)
    }
}

/// Gives each matrix to the least loaded of its holders, the most expensive first. Matrices with only
/// one holder have no choice, so they are counted before all others.
fn assign_owners(request: &Request, jobs: &mut [Job]) {
    let mut order: Vec<&mut Job> = jobs.iter_mut().collect();
    order.sort_by_cached_key(|job| (job.shards().len() > 1, request.class(job).order()));
    let mut loads = vec![0; request.world_size];
    for job in order {
        let mut lightest = BTreeMap::new();
        for &Shard { rank, .. } in job.shards() {
            let apart = request.settings.mode == Mode::PerReplica;
            let replica = if apart { job.distribution.ranks[rank].replica } else { 0 };
            let owner = lightest.entry(replica).or_insert(rank);
            if loads[rank] < loads[*owner] {
                *owner = rank;
            }
        }
        let mut owners: Vec<usize> = lightest.into_values().collect();
        owners.sort();
        let cost = request.class(job).cost();
        owners.iter().for_each(|&owner| loads[owner] += cost);
        job.owners = owners.into();
    }
}
