//! What all ranks agree on without talking: who iterates each matrix, and in which chunk.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use rayon::prelude::*;

use super::StateMap;
use super::batch::Kind;
use super::chunks::{self, Chunk, Ring};
use super::holding::{Holding, Part};
use super::traffic::Traffic;
use crate::model::{HeadRows, Matrix};
use crate::{DType, Error, Iteration, Mode, Options, Result, Route, Scale, Settings, Sharding};

/// Bounds the time and memory that planning takes.
const MAX_PARTS: usize = 1 << 24;

/// What the planner knows of a tensor.
#[derive(Clone, Debug)]
pub(crate) struct TensorSpec {
    pub name: String,
    /// Of the whole tensor.
    pub shape: Vec<usize>,
    pub route: Route,
    pub sharding: Sharding,
    pub scale: Scale,
    pub iteration: Iteration,
    /// The type of each of [`Role::STATE`](super::Role::STATE) that it has.
    pub state: [Option<DType>; 3],
}

impl TensorSpec {
    pub fn new(
        name: &str,
        shape: &[usize],
        weight_type: DType,
        route: Route,
        sharding: Sharding,
        options: &Options,
    ) -> Self {
        let adamw = route == Route::AdamW;
        let state = [
            (options.master_weights && weight_type != DType::F32).then_some(DType::F32),
            Some(if adamw { DType::F32 } else { options.momentum_type }),
            adamw.then_some(DType::F32),
        ];
        let (scale, iteration) = (options.scale, options.iteration.clone());
        Self { name: name.into(), shape: shape.into(), route, sharding, scale, iteration, state }
    }
}

/// Everything that a step's plans depend on.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub tensors: &'a [TensorSpec],
    /// Which tensors have a gradient.
    pub present: &'a [bool],
    /// Empty in a step without QK-clip.
    pub clip: &'a [HeadRows],
    pub settings: &'a Settings,
    pub world_size: usize,
}

/// One matrix to iterate.
pub(super) struct Job {
    pub tensor: usize,
    pub holding: Arc<Holding>,
    index: usize,
    /// In rank order: one rank, one in each replica, or all.
    pub owners: Arc<[usize]>,
}

impl Job {
    pub fn matrix(&self) -> &Matrix {
        &self.holding.matrices[self.index].0
    }

    pub fn parts(&self) -> &[Part] {
        &self.holding.matrices[self.index].1
    }

    pub fn part_of(&self, rank: usize) -> Option<&Part> {
        self.parts().binary_search_by_key(&rank, |part| part.rank).ok().map(|at| &self.parts()[at])
    }

    pub fn is_owner(&self, rank: usize) -> bool {
        self.owners.binary_search(&rank).is_ok()
    }

    fn same_replica(&self, a: usize, b: usize) -> bool {
        self.holding.ranks[a].replica == self.holding.ranks[b].replica
    }

    /// The other ranks that a holder sends its d to.
    pub fn gatherers(&self, holder: usize) -> impl Iterator<Item = usize> {
        self.owners
            .iter()
            .copied()
            .filter(move |&owner| owner != holder && self.same_replica(owner, holder))
    }

    /// The other ranks' parts that an owner gathers.
    pub fn gathered_by(&self, owner: usize) -> impl Iterator<Item = &Part> {
        self.parts()
            .iter()
            .filter(move |part| part.rank != owner && self.same_replica(owner, part.rank))
    }

    /// The owner that sends a holder its part of U, unless it is an owner itself.
    pub fn supplier(&self, holder: usize) -> Option<usize> {
        match *self.owners {
            _ if self.is_owner(holder) => None,
            [only] => Some(only),
            _ => self.gatherers(holder).next(),
        }
    }

    pub fn is_gathered(&self) -> bool {
        self.parts().iter().any(|part| self.gatherers(part.rank).next().is_some())
    }

    pub fn is_scattered(&self) -> bool {
        self.parts().iter().any(|part| !self.is_owner(part.rank))
    }

    /// Owners and holders, each once.
    pub fn ranks(&self) -> impl Iterator<Item = usize> {
        let holders = self.parts().iter().map(|part| part.rank);
        self.owners.iter().copied().chain(holders.filter(|&rank| !self.is_owner(rank)))
    }
}

pub(crate) struct Schedule<'a> {
    pub request: Request<'a>,
    /// For each tensor.
    pub(super) holdings: Vec<Arc<Holding>>,
    pub(super) jobs: Vec<Job>,
    pub(super) chunks: Vec<Chunk>,
    pub(super) ring: Ring,
    /// For each rank, the jobs that it does with no traffic.
    pub(super) local: Vec<Vec<u32>>,
    /// For each rank, the other jobs that it has a share in, as (chunk, job), in order.
    pub(super) shared: Vec<Vec<(u32, u32)>>,
    /// The most that any rank needs. All take as much, since NCCL registers only equal sizes.
    pub(super) exchange_bytes: usize,
}

impl<'a> Schedule<'a> {
    pub fn new(request: Request<'a>) -> Result<Self> {
        let mut distinct = HashMap::new();
        let mut holdings = Vec::new();
        for tensor in request.tensors {
            let holding = match distinct.entry((&tensor.shape, &tensor.route, &tensor.sharding)) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(Arc::new(Holding::new(tensor)?)),
            };
            holdings.push(Arc::clone(holding));
        }

        let parts = |holding: &Arc<Holding>| {
            holding.matrices.iter().map(|(_, parts)| parts.len()).sum::<usize>()
        };
        if holdings.iter().map(parts).sum::<usize>() > MAX_PARTS {
            let reason = "counting a matrix once for each rank that holds some of it, there are over 2^24; replicate less";
            return Err(Error::Layout(reason.into()));
        }

        let everyone: Arc<[usize]> = (0..request.world_size).collect();
        let mut jobs = Vec::new();
        for (tensor, holding) in
            holdings.iter().enumerate().filter(|&(tensor, _)| request.present[tensor])
        {
            let job =
                |index| Job { tensor, holding: holding.clone(), index, owners: everyone.clone() };
            jobs.extend((0..holding.matrices.len()).map(job));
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
        let ring = Ring::new(&request, &jobs, &travelling);
        let chunks = chunks::cut(&request, &jobs, travelling, ring);
        let mut shared = vec![Vec::new(); request.world_size];
        for (index, chunk) in chunks.iter().enumerate() {
            for &job in &chunk.jobs {
                jobs[job].ranks().for_each(|rank| shared[rank].push((index as u32, job as u32)));
            }
        }
        let schedule =
            Self { request, holdings, jobs, chunks, ring, local, shared, exchange_bytes: 0 };
        let ranks = (0..request.world_size).into_par_iter();
        let most = ranks.map(|rank| Traffic::of_chunks(&schedule, rank).1).max();
        Ok(Self { exchange_bytes: most.unwrap_or(0), ..schedule })
    }

    pub fn state_map(&self, rank: usize) -> StateMap {
        let len = |tensor: usize| self.holdings[tensor].ranks[rank].block.shape().iter().product();
        StateMap::new(self.request.tensors, len, self.request.settings.offload)
    }
}

impl<'a> Request<'a> {
    pub(super) fn kind(&self, job: &Job) -> Kind<'a> {
        let Matrix { rows, columns, .. } = *job.matrix();
        Kind { rows, columns, iteration: &self.tensors[job.tensor].iteration }
    }
}

/// Gives each matrix to the least loaded of its holders, the dearest first. Matrices with only
/// one holder have no choice, so they are counted before all others.
fn assign_owners(request: &Request, jobs: &mut [Job]) {
    let mut order: Vec<&mut Job> = jobs.iter_mut().collect();
    order.sort_by_cached_key(|job| (job.parts().len() > 1, Reverse(request.kind(job).cost())));
    let mut loads = vec![0; request.world_size];
    for job in order {
        let mut lightest = BTreeMap::new();
        for &Part { rank, .. } in job.parts() {
            let apart = request.settings.mode == Mode::PerReplica;
            let team = if apart { job.holding.ranks[rank].replica } else { 0 };
            let owner = lightest.entry(team).or_insert(rank);
            if loads[rank] < loads[*owner] {
                *owner = rank;
            }
        }
        let mut owners: Vec<usize> = lightest.into_values().collect();
        owners.sort();
        let cost = request.kind(job).cost();
        owners.iter().for_each(|&owner| loads[owner] += cost);
        job.owners = owners.into();
    }
}
