//! Which part of a tensor each rank holds. The rules are those of PyTorch's DTensor.

mod block;
mod named;
mod shards;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use block::Block;
pub(crate) use block::{Rectangle, Stripe};
pub use named::Layout;

use crate::{Error, Result};

/// The most ranks in one optimizer.
pub(crate) const MAX_RANKS: usize = 1 << 14;

/// What one axis of a mesh does to a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Every rank along the axis holds the same elements.
    Replicate,
    /// Splits this dimension: of n elements over k ranks, each takes the next ceil(n/k) that are left.
    Shard(usize),
    /// As `Shard`, after axes to the right have split the dimension into `split_factor` parts.
    StridedShard {
        /// The dimension to split.
        dimension: usize,
        /// The product of the sizes of the axes that split it first.
        split_factor: usize,
    },
    /// Flattens the tensor and pads it, so that every rank holds ceil(n/k) elements, as ZeRO-3 does.
    Flat,
}

/// A mesh of all the ranks, with a placement for each of its axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sharding {
    mesh: Vec<usize>,
    placements: Vec<Placement>,
    /// The axes that split a dimension, with that dimension, in the order in which they do so.
    splits: Vec<(usize, usize)>,
    /// Each rank's row-major position in the mesh, if it is not the rank itself.
    positions: Option<Arc<[usize]>>,
}

impl Sharding {
    /// A mesh whose ranks are numbered row-major.
    pub fn new(mesh: &[usize], placements: &[Placement]) -> Result<Self> {
        let refuse = |reason: &str| {
            Error::Layout(format!("mesh {mesh:?} with placements {placements:?}: {reason}"))
        };
        if mesh.len() != placements.len() {
            return Err(refuse("each axis needs one placement"));
        }
        if !(1..=MAX_RANKS).contains(&mesh.iter().fold(1, |n: usize, &size| n.saturating_mul(size)))
        {
            return Err(refuse(&format!("a mesh has from 1 to {MAX_RANKS} ranks")));
        }
        let splitting = placements.iter().filter(|&&p| p != Placement::Replicate).count();
        if placements.contains(&Placement::Flat) && splitting > 1 {
            return Err(refuse("Flat goes with Replicate only"));
        }
        let mut splits: Vec<(usize, usize)> = Vec::new();
        for (axis, placement) in placements.iter().enumerate().rev() {
            let (dimension, split_factor) = match *placement {
                Placement::Shard(dimension) => (dimension, 1),
                Placement::StridedShard { dimension, split_factor } => (dimension, split_factor),
                Placement::Replicate | Placement::Flat => continue,
            };
            let parts_after = |count: &usize| -> usize {
                let same = splits[..*count].iter().filter(|&&(_, other)| other == dimension);
                same.map(|&(axis, _)| mesh[axis]).product()
            };
            let position = (0..=splits.len()).find(|count| parts_after(count) == split_factor);
            let reason =
                format!("no axes to the right split dimension {dimension} {split_factor} ways");
            let position = position.ok_or_else(|| refuse(&reason))?;
            splits.insert(position, (axis, dimension));
        }
        Ok(Self { mesh: mesh.into(), placements: placements.into(), splits, positions: None })
    }

    /// Every rank holds the whole tensor.
    pub fn replicated(world_size: usize) -> Result<Self> {
        Self::new(&[world_size], &[Placement::Replicate])
    }

    /// Gives the rank at each position of the mesh, in row-major order.
    pub fn with_ranks(mut self, ranks: &[usize]) -> Result<Self> {
        let mut positions: Vec<usize> = (0..ranks.len()).collect();
        positions.sort_by_key(|&position| ranks[position]);
        if !positions.iter().map(|&position| ranks[position]).eq(0..self.world_size()) {
            let mesh = &self.mesh;
            let reason = format!("mesh {mesh:?} needs each rank once, not {ranks:?}");
            return Err(Error::Layout(reason));
        }
        self.positions = (!ranks.is_sorted()).then(|| positions.into());
        Ok(self)
    }

    /// The size of each axis of the mesh.
    pub fn mesh(&self) -> &[usize] {
        &self.mesh
    }

    /// What each axis does.
    pub fn placements(&self) -> &[Placement] {
        &self.placements
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.mesh.iter().product()
    }

    /// The part of a tensor that a rank holds.
    pub fn block(&self, shape: &[usize], rank: usize) -> Result<Block> {
        if rank >= self.world_size() {
            return Err(Error::Layout(format!("rank {rank} is not in mesh {:?}", self.mesh)));
        }
        let len = crate::model::checked_len("to shard", shape)?;
        if let Some(axis) = self.placements.iter().position(|&p| p == Placement::Flat) {
            let elements = split(0..len, self.mesh[axis], self.coordinate(rank, axis));
            return Ok(Block::Flat { elements, padded_len: len.div_ceil(self.mesh[axis]) });
        }
        let mut ranges: Vec<Range<usize>> = shape.iter().map(|&size| 0..size).collect();
        for &(axis, dimension) in &self.splits {
            let range = ranges.get_mut(dimension).ok_or_else(|| {
                Error::Layout(format!("shape {shape:?} has no dimension {dimension} to shard"))
            })?;
            *range = split(range.clone(), self.mesh[axis], self.coordinate(rank, axis));
        }
        Ok(Block::Box(ranges))
    }

    /// That of a tensor which has only this many of the first dimensions, and then one that is whole.
    pub(crate) fn of_leading(&self, dimensions: usize) -> Self {
        let mut kept = self.clone();
        kept.splits.retain(|&(_, dimension)| dimension < dimensions);
        for (axis, placement) in kept.placements.iter_mut().enumerate() {
            if !kept.splits.iter().any(|split| split.0 == axis) {
                *placement = Placement::Replicate;
            }
        }
        kept
    }

    /// How many whole copies of the tensor the ranks hold.
    pub(crate) fn replicas(&self) -> usize {
        let axes = self.mesh.iter().zip(&self.placements);
        axes.filter(|axis| *axis.1 == Placement::Replicate).map(|(size, _)| size).product()
    }

    /// Which whole copy of the tensor a rank helps to hold, and which piece of a copy it holds.
    pub(crate) fn replica_and_piece(&self, rank: usize) -> (usize, usize) {
        let (mut replica, mut piece) = (0, 0);
        for (axis, &placement) in self.placements.iter().enumerate() {
            let index = if placement == Placement::Replicate { &mut replica } else { &mut piece };
            *index = *index * self.mesh[axis] + self.coordinate(rank, axis);
        }
        (replica, piece)
    }

    fn coordinate(&self, rank: usize, axis: usize) -> usize {
        let position = self.positions.as_ref().map_or(rank, |positions| positions[rank]);
        position / self.mesh[axis + 1..].iter().product::<usize>() % self.mesh[axis]
    }
}

impl fmt::Display for Sharding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (axis, (size, placement)) in self.mesh.iter().zip(&self.placements).enumerate() {
            f.write_str(if axis == 0 { "" } else { ", " })?;
            match placement {
                Placement::StridedShard { dimension, split_factor } => {
                    write!(f, "StridedShard({dimension}, {split_factor}) over {size}")?
                }
                other => write!(f, "{other:?} over {size}")?,
            }
        }
        self.positions.as_ref().map_or(Ok(()), |positions| write!(f, ", ranks at {positions:?}"))
    }
}

/// Part `index` of `parts`. The last ones may be short or empty.
fn split(range: Range<usize>, parts: usize, index: usize) -> Range<usize> {
    let bound = |index: usize| range.end.min(range.start + index * range.len().div_ceil(parts));
    bound(index)..bound(index + 1)
}
