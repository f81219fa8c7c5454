//! The Hopper product's tiles: their shape, their order, and which block takes each.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt;

use bytemuck::{Pod, Zeroable};

use crate::ProductKernel;

/// Rows of a consumer, columns of a piece, and depth of a stage.
const SIDE: usize = 64;
const BOX_BYTES: usize = SIDE * SIDE * 2;
/// Rows that are finished together, so that the tiles in flight share their operands in L2.
const BAND_ROWS: usize = 2048;

/// Cycles for the tensor cores to multiply one piece by one stage.
const MULTIPLY_CYCLES: usize = 128;
/// Cycles for one box to come from L2 while every multiprocessor is loading.
const LOAD_CYCLES: usize = 150;
/// Cycles for a consumer to round and store one piece.
const STORE_CYCLES: usize = 700;

/// The compile-time configuration of `cuda/product.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TileShape {
    pub consumers: usize,
    pub pieces: usize,
    pub stages: usize,
    pub resident: usize,
}

/// What the choice of tiles depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ProductShape {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub symmetric: bool,
}

/// One entry of the kernel's table.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Tile {
    matrix: u32,
    row: u32,
    column: u32,
    pieces: u32,
}

impl TileShape {
    pub fn of(kernel: ProductKernel) -> Option<Self> {
        let (consumers, pieces, stages, resident) = match kernel {
            ProductKernel::Auto | ProductKernel::Simple => return None,
            ProductKernel::Tile64x64 => (1, 1, 6, 2),
            ProductKernel::Tile64x128 => (1, 2, 4, 2),
            ProductKernel::Tile128x128 => (2, 2, 6, 1),
            ProductKernel::Tile128x192 => (2, 3, 4, 1),
            ProductKernel::Tile128x256 => (2, 4, 4, 1),
        };
        Some(Self { consumers, pieces, stages, resident })
    }

    /// The shape whose busiest multiprocessor should finish first.
    pub fn best_for(product: ProductShape, multiprocessors: usize) -> Option<Self> {
        let shapes = ProductKernel::ALL.iter().filter_map(|&kernel| Self::of(kernel));
        shapes.min_by_key(|shape| shape.deal(product, multiprocessors).1)
    }

    pub fn threads(self) -> usize {
        128 * self.consumers + if (self.consumers, self.pieces) == (2, 4) { 128 } else { 32 }
    }

    /// The stages, two outgoing boxes a consumer, and the barriers padded to the boxes' alignment.
    pub fn shared_bytes(self) -> usize {
        (self.stages * (self.consumers + self.pieces) + 2 * self.consumers) * BOX_BYTES + 1024
    }

    /// The number of blocks, and their table: a row for each turn, ended by an empty row.
    pub fn table(self, product: ProductShape, multiprocessors: usize) -> (usize, Vec<Tile>) {
        let (hands, _) = self.deal(product, multiprocessors * self.resident);
        let turns = hands.iter().map(Vec::len).max().unwrap_or(0);
        let row = |turn| hands.iter().map(move |hand| hand.get(turn).copied().unwrap_or_default());
        (hands.len(), (0..=turns).flat_map(row).collect())
    }

    /// Gives each tile to the block that is free first. Also returns when the last one finishes.
    fn deal(self, product: ProductShape, blocks: usize) -> (Vec<Vec<Tile>>, usize) {
        let mut tiles = self.tiles(product);
        // Ending on the cheapest tiles evens out the finish.
        let ending = tiles.len().saturating_sub(2 * blocks);
        tiles[ending..].sort_by_key(|tile| Reverse(self.cycles(product, tile)));

        let mut hands = vec![Vec::new(); blocks.min(tiles.len())];
        let mut free: BinaryHeap<_> = (0..hands.len()).map(|block| Reverse((0, block))).collect();
        for tile in tiles {
            if let Some(mut first) = free.peek_mut() {
                let Reverse((cycles, block)) = &mut *first;
                *cycles += self.cycles(product, &tile);
                hands[*block].push(tile);
            }
        }
        (hands, free.iter().map(|&Reverse((cycles, _))| cycles).max().unwrap_or(0))
    }

    fn tiles(self, product: ProductShape) -> Vec<Tile> {
        let (height, width) = (SIDE * self.consumers, SIDE * self.pieces);
        let mut of_one = Vec::new();
        for band in (0..product.rows).step_by(BAND_ROWS) {
            for column in (0..product.columns).step_by(width) {
                for row in (band..product.rows.min(band + BAND_ROWS)).step_by(height) {
                    let diagonal = if product.symmetric { row + height } else { usize::MAX };
                    let wanted = product.columns.min(diagonal).saturating_sub(column).min(width);
                    let [row, column, pieces] =
                        [row, column, wanted.div_ceil(SIDE)].map(|n| n as u32);
                    of_one.extend((pieces > 0).then_some(Tile { matrix: 0, row, column, pieces }));
                }
            }
        }
        let of_matrix = |matrix| of_one.iter().map(move |&tile| Tile { matrix, ..tile });
        (0..product.batch as u32).flat_map(of_matrix).collect()
    }

    /// An estimate, good enough to rank shapes and to balance blocks.
    fn cycles(self, product: ProductShape, tile: &Tile) -> usize {
        let (row, column, pieces) = (tile.row as usize, tile.column as usize, tile.pieces as usize);
        let rows = (row..product.rows).step_by(SIDE).take(self.consumers);
        let up_to_diagonal = |row: usize| pieces.min((row + SIDE - column) / SIDE);
        let computed: usize =
            rows.map(|row| if product.symmetric { up_to_diagonal(row) } else { pieces }).sum();
        let stage = (computed * MULTIPLY_CYCLES).max((self.consumers + pieces) * LOAD_CYCLES);
        product.depth.div_ceil(SIDE) * stage + pieces * STORE_CYCLES / self.resident
    }
}

impl fmt::Display for TileShape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}x{}", SIDE * self.consumers, SIDE * self.pieces)
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    fn blocks_reach_each_wanted_piece_once(
        #[values((1, 1, false), (130, 700, false), (2500, 64, false), (65, 65, true), (2400, 2400, true))]
        size: (usize, usize, bool),
    ) {
        let (rows, columns, symmetric) = size;
        let product = ProductShape { batch: 3, rows, columns, depth: 100, symmetric };
        let wanted =
            |&(_, row, column): &(usize, usize, usize)| row < rows && (!symmetric || column <= row);
        for shape in ProductKernel::ALL.iter().filter_map(|&kernel| TileShape::of(kernel)) {
            assert!(shape.resident * (shape.shared_bytes() + 1024) <= 228 << 10);
            let (blocks, table) = shape.table(product, 7);
            let mut reached = Vec::new();
            for block in 0..blocks {
                let hand = (block..).step_by(blocks).map(|index| table[index]);
                for tile in hand.take_while(|tile| tile.pieces > 0) {
                    for (down, across) in ndarray::indices((shape.consumers, tile.pieces as usize))
                    {
                        let (row, column) =
                            (tile.row as usize + SIDE * down, tile.column as usize + SIDE * across);
                        reached.push((tile.matrix as usize, row, column));
                    }
                }
            }
            reached.retain(wanted);
            reached.sort();
            let all =
                ndarray::indices((3, rows.div_ceil(SIDE), columns.div_ceil(SIDE))).into_iter();
            let all = all.map(|(matrix, row, column)| (matrix, SIDE * row, SIDE * column));
            assert_eq!(reached, all.filter(wanted).collect::<Vec<_>>(), "{shape}");
        }
    }
}
