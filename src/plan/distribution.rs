//! Which ranks hold which shard of each of a tensor's matrices.

use std::ops::Range;

use super::TensorSpec;
use crate::model::{Matrix, Piece};
use crate::{Block, Error, Result};

/// The same for all tensors of one shape, route and sharding, so that they can share it.
pub(super) struct Distribution {
    /// For each rank.
    pub ranks: Vec<Holder>,
    /// Each matrix, with its non-empty shards in rank order.
    pub matrices: Vec<(Matrix, Vec<Shard>)>,
    /// What each matrix is rearranged into, in groups of one shape. Empty if it is iterated as it lies.
    pub pieces: Vec<Vec<Piece>>,
}

pub(super) struct Holder {
    pub block: Block,
    /// Ranks of one replica hold a whole copy between them.
    pub replica: usize,
    /// Ranks with the same position within their replicas hold the same block.
    pub position: usize,
}

/// One rank's elements of a matrix, as a run of its block.
#[derive(Clone, Debug)]
pub(super) struct Shard {
    pub rank: usize,
    pub elements: Range<usize>,
}

impl Distribution {
    pub fn new(tensor: &TensorSpec) -> Result<Self> {
        let TensorSpec { name, shape, sharding, .. } = tensor;
        let matrices = tensor.route.matrices(name, shape)?;
        let mut matrices: Vec<_> =
            matrices.into_iter().map(|matrix| (matrix, Vec::new())).collect();
        let mut ranks = Vec::new();
        for rank in 0..sharding.world_size() {
            let block = sharding.block(shape, rank).map_err(|error| Error::tensor(name, error))?;
            if let Some(last) = block.len().checked_sub(1) {
                let [first, last] = [0, last].map(|local| block.whole_index(shape, local));
                let from = matrices.partition_point(|(matrix, _)| matrix.elements().end <= first);
                let met =
                    matrices[from..].iter_mut().take_while(|(matrix, _)| matrix.start <= last);
                for (matrix, shards) in met {
                    let elements = block.local(shape, matrix.elements());
                    shards.extend((!elements.is_empty()).then_some(Shard { rank, elements }));
                }
            }
            let (replica, position) = sharding.replica_and_piece(rank);
            ranks.push(Holder { block, replica, position });
        }
        let pieces = matrices.first().and_then(|(matrix, _)| tensor.route.pieces(matrix));
        let mut pieces = pieces.unwrap_or_default();
        pieces.sort_by_key(Piece::size);
        let pieces = pieces.chunk_by(|a, b| a.size() == b.size()).map(<[Piece]>::to_vec).collect();
        Ok(Self { ranks, matrices, pieces })
    }
}
