//! One matrix to iterate, and the ranks that have a part in it.

use std::sync::Arc;

use super::class::JobClass;
use super::distribution::{Distribution, Shard};
use super::matrix::MatrixClass;
use super::request::Request;
use crate::DType;
use crate::model::{Matrix, Piece};
use crate::op::{FactorTable, Place};

pub(super) struct Job {
    pub tensor: usize,
    pub distribution: Arc<Distribution>,
    /// Among the distribution's matrices.
    pub index: usize,
    /// In rank order: one rank, one in each replica, or all.
    pub owners: Arc<[usize]>,
    /// The type of its weights, if a stage looks at them.
    pub seen: Option<DType>,
}

impl Job {
    pub fn matrix(&self) -> &Matrix {
        &self.distribution.matrices[self.index].0
    }

    pub fn shards(&self) -> &[Shard] {
        &self.distribution.matrices[self.index].1
    }

    pub fn shard_of(&self, rank: usize) -> Option<&Shard> {
        let at = self.shards().binary_search_by_key(&rank, |shard| shard.rank).ok()?;
        Some(&self.shards()[at])
    }

    /// The ranks that keep its values of a line's state, if there is such state.
    pub fn keepers(&self) -> &[Shard] {
        self.distribution.keepers.get(self.index).map_or(&[], Vec::as_slice)
    }

    pub fn kept_by(&self, rank: usize) -> Option<&Shard> {
        let at = self.keepers().binary_search_by_key(&rank, |shard| shard.rank).ok()?;
        Some(&self.keepers()[at])
    }

    /// What is orthogonalised, in order: its pieces, or else all of it.
    pub fn pieces(&self) -> Vec<Piece> {
        let mut pieces = self.distribution.pieces.concat();
        pieces.sort_by_key(|piece| piece.start);
        pieces.extend(pieces.is_empty().then(|| self.matrix().as_piece()));
        pieces
    }

    /// The type of its weights, if an owner must put them together from shards for a stage.
    pub fn gathered_weights(&self) -> Option<DType> {
        self.seen.filter(|_| self.shards()[0].elements.len() < self.matrix().len())
    }

    /// The smallest table that can give each piece its own factors, at this place.
    pub fn factor_table(&self, place: Place) -> FactorTable {
        fn gcd(a: usize, b: usize) -> usize {
            if b == 0 { a } else { gcd(b, a % b) }
        }
        let (matrix, pieces) = (self.matrix(), self.distribution.pieces.iter().flatten());
        let period = pieces.clone().next().map_or(matrix.len(), |piece| piece.period);
        let unit = pieces.fold(period, |unit, piece| gcd(unit, piece.run));
        FactorTable { place, matrix_start: matrix.start, period, unit }
    }

    /// In that table.
    pub fn factor_pairs(&self) -> usize {
        let FactorTable { period, unit, .. } = self.factor_table(Place::in_scratch(DType::F32, 0));
        period / unit
    }

    /// Whether this rank has all of the matrix, from the start of a quad on, and it is not split.
    pub fn is_whole_on(&self, rank: usize) -> bool {
        let is_whole = |it: &Shard| {
            it.elements.len() == self.matrix().len() && it.elements.start.is_multiple_of(4)
        };
        self.shard_of(rank).is_some_and(is_whole) && self.distribution.pieces.is_empty()
    }

    pub fn is_owner(&self, rank: usize) -> bool {
        self.owners.binary_search(&rank).is_ok()
    }

    fn same_replica(&self, a: usize, b: usize) -> bool {
        self.distribution.ranks[a].replica == self.distribution.ranks[b].replica
    }

    /// The other ranks that a holder sends its d to.
    pub fn gatherers(&self, holder: usize) -> impl Iterator<Item = usize> {
        let owners = self.owners.iter().copied();
        owners.filter(move |&owner| owner != holder && self.same_replica(owner, holder))
    }

    /// The other ranks' shards that an owner gathers.
    pub fn gathered_by(&self, owner: usize) -> impl Iterator<Item = &Shard> {
        let others = self.shards().iter().filter(move |shard| shard.rank != owner);
        others.filter(move |shard| self.same_replica(owner, shard.rank))
    }

    /// The owner that sends a holder its shard of U, unless it is an owner itself.
    pub fn supplier(&self, holder: usize) -> Option<usize> {
        match *self.owners {
            _ if self.is_owner(holder) => None,
            [only] => Some(only),
            _ => self.gatherers(holder).next(),
        }
    }

    /// At most so many elements come to an owner as d, or leave it as U. Its own shard does neither,
    /// unless another rank has a copy of some shard.
    pub fn travelling_len(&self) -> usize {
        let has_copies = self.distribution.ranks.last().is_some_and(|rank| rank.replica > 0);
        let own = self.shard_of(self.owners[0]).filter(|_| !has_copies && self.owners.len() == 1);
        self.matrix().len() - own.map_or(0, |shard| shard.elements.len())
    }

    pub fn is_gathered(&self) -> bool {
        self.shards().iter().any(|shard| self.gatherers(shard.rank).next().is_some())
    }

    pub fn is_scattered(&self) -> bool {
        self.shards().iter().any(|shard| !self.is_owner(shard.rank))
    }

    /// Owners and holders, each once.
    pub fn ranks(&self) -> impl Iterator<Item = usize> {
        let holders = self.shards().iter().map(|shard| shard.rank);
        self.owners.iter().copied().chain(holders.filter(|&rank| !self.is_owner(rank)))
    }
}

impl Request<'_> {
    pub(super) fn class<'a>(&'a self, job: &'a Job) -> JobClass<'a> {
        let Matrix { rows, columns, .. } = *job.matrix();
        let whole = MatrixClass { rows, columns, iteration: &self.tensors[job.tensor].iteration };
        let (pieces, stages) = (&job.distribution.pieces, &self.tensors[job.tensor].stages);
        JobClass { whole, pieces, stages, gathered_weights: job.gathered_weights() }
    }
}
