//! Which ranks hold which shard of each of a tensor's matrices.

use std::ops::Range;

use super::TensorSpec;
use crate::model::{Matrix, Piece};
use crate::{Block, Error, Result, Sharding};

/// The same for all tensors of one shape, route, sharding and kind of state, so that they can share it.
pub(super) struct Distribution {
    /// For each rank.
    pub ranks: Vec<Holder>,
    /// Each matrix, with its non-empty shards in rank order.
    pub matrices: Vec<(Matrix, Vec<Shard>)>,
    /// What each matrix is rearranged into, in groups of one shape. Empty if it is iterated as it lies.
    pub pieces: Vec<Vec<Piece>>,
    /// If there is state with a value for each line: for each matrix, the ranks that keep its values,
    /// in order. They include all that have a shard of it.
    pub keepers: Vec<Vec<Shard>>,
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
        let TensorSpec { name, shape, sharding, route, .. } = tensor;
        let matrices = route.matrices(name, shape)?;
        let holder = |rank| {
            let block = sharding.block(shape, rank).map_err(|error| Error::tensor(name, error))?;
            let (replica, position) = sharding.replica_and_piece(rank);
            Ok(Holder { block, replica, position })
        };
        let ranks: Vec<Holder> = (0..sharding.world_size()).map(holder).collect::<Result<_>>()?;
        let runs = Vec::from_iter(matrices.iter().map(Matrix::elements));
        let shards = shards_of(&runs, shape, &Vec::from_iter(ranks.iter().map(|it| &it.block)))?;

        let pieces = matrices.first().and_then(|matrix| route.pieces(matrix));
        let mut keepers = Vec::new();
        if let Some(buffer) = tensor.line_state() {
            let count = |piece: &Piece| buffer.extent.lines(piece).count();
            let of_pieces = pieces.as_ref().map(|pieces| pieces.iter().map(count).sum());
            let counts =
                matrices.iter().map(|it| of_pieces.unwrap_or_else(|| count(&it.as_piece())));
            let runs =
                counts.scan(0, |end, count| Some(std::mem::replace(end, *end + count)..*end));
            let (shape, sharding) = tensor.state_layout(buffer.extent);
            let blocks = (0..ranks.len()).map(|rank| sharding.block(&shape, rank));
            let blocks: Vec<Block> = blocks.collect::<Result<_>>()?;
            keepers = shards_of(&Vec::from_iter(runs), &shape, &Vec::from_iter(&blocks))?;
        }

        let mut pieces = pieces.unwrap_or_default();
        pieces.sort_by_key(Piece::size);
        let pieces = pieces.chunk_by(|a, b| a.size() == b.size()).map(<[Piece]>::to_vec).collect();
        Ok(Self { ranks, matrices: matrices.into_iter().zip(shards).collect(), pieces, keepers })
    }

    pub fn shard_count(&self) -> usize {
        let lists = self.matrices.iter().map(|(_, shards)| shards).chain(&self.keepers);
        lists.map(Vec::len).sum()
    }
}

/// For each of a tensor's runs, which follow each other, the ranks whose blocks have some of it.
fn shards_of(runs: &[Range<usize>], shape: &[usize], blocks: &[&Block]) -> Result<Vec<Vec<Shard>>> {
    let met = |block: &Block| {
        let Some(last) = block.len().checked_sub(1) else { return 0..0 };
        let [first, last] = [0, last].map(|local| block.whole_index(shape, local));
        runs.partition_point(|run| run.end <= first)..runs.partition_point(|run| run.start <= last)
    };
    Sharding::check_shard_count(blocks.iter().map(|block| met(block).len()).sum())?;
    let mut shards = vec![Vec::new(); runs.len()];
    for (rank, block) in blocks.iter().enumerate() {
        for index in met(block) {
            let elements = block.local(shape, runs[index].clone());
            shards[index].extend((!elements.is_empty()).then_some(Shard { rank, elements }));
        }
    }
    Ok(shards)
}
