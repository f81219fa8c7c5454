//! The tiles of one product: which there are, in what order, and roughly what they cost.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use super::shapes::{SIDE, TileShape};
use crate::op::{Product, ProductShape, Tables};
use crate::product::chain::{Tile, tiles_in_bands};
use crate::product::memo::Memo;

/// Cycles for the tensor cores to multiply one piece by one stage.
const MULTIPLY_CYCLES: usize = 128;
/// Cycles for one box to come from L2 while every multiprocessor is loading.
const LOAD_CYCLES: usize = 150;
/// A matrix with no more tiles than this is in L2 whatever their order.
const FEW_TILES: usize = 256;

impl TileShape {
    fn height(self) -> usize {
        SIDE * self.consumers * self.cluster
    }

    /// Those of one matrix, each a whole cluster's.
    pub fn tiles(self, product: ProductShape, band_rows: usize) -> Vec<Tile> {
        let mut tiles = tiles_in_bands(product, [self.height(), SIDE * self.pieces], band_rows);
        // Ending on the cheapest evens out the finish.
        if tiles.len() <= FEW_TILES {
            tiles.sort_by_key(|&tile| Reverse(self.cycles(product, tile)));
        }
        tiles
    }

    /// For each 64 rows of the tile, the pieces that they need.
    pub fn pieces(self, product: ProductShape, tile: Tile) -> impl Iterator<Item = usize> + Clone {
        let rows = (tile.row as usize..product.rows).step_by(SIDE).take(self.height() / SIDE);
        rows.map(move |row| {
            let end =
                if product.symmetric { product.columns.min(row + SIDE) } else { product.columns };
            end.saturating_sub(tile.column as usize).div_ceil(SIDE).min(self.pieces)
        })
    }

    /// Of its stages alone.
    pub fn cycles(self, product: ProductShape, tile: Tile) -> usize {
        let pieces = self.pieces(product, tile);
        let (computed, loaded) = (pieces.clone().sum::<usize>(), pieces.max().unwrap_or(0));
        let stage = (computed * MULTIPLY_CYCLES).max((self.height() / SIDE + loaded) * LOAD_CYCLES);
        product.depth.div_ceil(SIDE) * stage / self.cluster
    }
}

/// Each list of tiles that has been made, a tile to a word. The last part of the key is a band's rows.
#[derive(Default)]
pub(super) struct TileLists(Memo<(TileShape, ProductShape, usize), Arc<[u64]>>);

impl TileLists {
    /// For each product, the words of the tables that list one matrix's tiles.
    pub fn place(
        &self,
        products: &[&Product],
        shape: TileShape,
        band_rows: usize,
        tables: &mut Tables,
    ) -> Vec<Range<usize>> {
        let place = |product: ProductShape| {
            let words =
                || shape.tiles(product, band_rows).into_iter().map(bytemuck::must_cast).collect();
            tables
                .share(&self.0.get((shape, ProductShape { batch: 0, ..product }, band_rows), words))
        };
        products.iter().map(|product| product.shape()).map(place).collect()
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;
    use crate::ProductKernel;

    #[rstest]
    fn tiles_reach_each_wanted_piece_once(
        #[values((1, 1, false), (130, 700, false), (2500, 64, false), (65, 65, true), (2400, 2400, true))]
        size: (usize, usize, bool),
        #[values(1, 2)] cluster: usize,
    ) {
        let (rows, columns, symmetric) = size;
        let product = ProductShape { batch: 3, rows, columns, depth: 100, symmetric };
        for shape in ProductKernel::ALL.iter().filter_map(|&kernel| TileShape::of(kernel)) {
            let (shape, mut reached) = (TileShape { cluster, ..shape }, Vec::new());
            for tile in shape.tiles(product, 700) {
                let (row, column) = (tile.row as usize / SIDE, tile.column as usize / SIDE);
                for (row, pieces) in (row..).zip(shape.pieces(product, tile)) {
                    reached.extend((column..column + pieces).map(|column| (row, column)));
                }
            }
            reached.sort();
            let all = ndarray::indices((rows.div_ceil(SIDE), columns.div_ceil(SIDE))).into_iter();
            let wanted: Vec<_> = all.filter(|(row, column)| !symmetric || column <= row).collect();
            assert_eq!(reached, wanted, "{shape}");
        }
    }
}
