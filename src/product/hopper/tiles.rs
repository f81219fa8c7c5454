//! The tiles of one product: which there are, in what order, and roughly what they cost.

use std::cmp::Reverse;
use std::sync::Arc;

use super::shapes::{SIDE, TileShape};
use crate::op::{ProductShape, Tables};
use crate::product::Products;
use crate::product::chain::{BAND_ROWS, Tile, TileList, tiles_in_bands};
use crate::product::memo::Memo;

/// Cycles for the tensor cores to multiply one piece by one stage.
const MULTIPLY_CYCLES: usize = 128;
/// Cycles for one box to come from L2 while every multiprocessor is loading.
const LOAD_CYCLES: usize = 150;
/// A matrix with no more tiles than this is in L2 whatever their order.
const FEW_TILES: usize = 256;
/// The most stages of all the tiles of a strip together.
const STRIP_STAGES: usize = 16;

/// 0 for the rows and 1 for the columns. A square X counts as wide, as it does in `Batch::apply`.
fn long_axis(product: ProductShape) -> usize {
    usize::from(product.rows <= product.columns)
}

impl TileShape {
    fn height(self) -> usize {
        SIDE * self.consumers * self.cluster
    }

    /// Those of one matrix, each a whole cluster's.
    pub fn tiles(self, product: ProductShape, band_rows: usize) -> Vec<Tile> {
        self.strips(product, 1, band_rows)
    }

    /// The first tile of each of one matrix's strips of this length.
    fn strips(self, product: ProductShape, length: usize, band_rows: usize) -> Vec<Tile> {
        let mut size = [self.height(), SIDE * self.pieces];
        size[long_axis(product)] *= length;
        let mut tiles = tiles_in_bands(product, size, band_rows);
        // Ending on the cheapest evens out the finish.
        if tiles.len() <= FEW_TILES {
            tiles.sort_by_key(|&tile| Reverse(self.cycles(product, tile)));
        }
        tiles
    }

    /// The tiles that one ticket stands for, as `cuda/strips.cuh` says. No cluster gets more tiles than
    /// its even share.
    pub fn strip_length(self, product: ProductShape, multiprocessors: usize) -> usize {
        if product.symmetric {
            return 1;
        }
        let down = product.rows.div_ceil(self.height());
        let across = product.columns.div_ceil(SIDE * self.pieces);
        let clusters = (multiprocessors * self.resident() / self.cluster).max(1);
        let for_each_cluster = (product.batch * down * across).div_ceil(clusters);
        let most = (STRIP_STAGES / product.depth.div_ceil(SIDE)).max(1);
        // The same number of turns for each cluster, and strips of one length.
        let length = for_each_cluster.div_ceil(for_each_cluster.div_ceil(most));
        let along = [down, across][long_axis(product)];
        along.div_ceil(along.div_ceil(length))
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

/// Each list of tiles that has been made, a tile to a word. The key ends with a strip's length and a
/// band's rows.
#[derive(Default)]
pub(super) struct TileLists(Memo<(TileShape, ProductShape, [usize; 2]), Arc<[u64]>>);

impl TileLists {
    /// Puts in the tables, for each of the products, a list of one matrix's tiles.
    pub fn place(&self, batch: &Products, shape: TileShape, tables: &mut Tables) -> Vec<TileList> {
        let band_rows = batch.choice.band_rows.unwrap_or(BAND_ROWS);
        let place = |product: ProductShape| {
            let strip = shape.strip_length(product, batch.device.multiprocessors);
            let strip = if batch.has_strips { strip } else { 1 };
            let tiles = || shape.strips(product, strip, band_rows).into_iter();
            let key = (shape, ProductShape { batch: 0, ..product }, [strip, band_rows]);
            let words = self.0.get(key, || tiles().map(bytemuck::must_cast).collect());
            TileList { words: tables.share(&words), strip }
        };
        batch.list.iter().map(|product| product.shape()).map(place).collect()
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
        #[values(1, 132)] multiprocessors: usize,
    ) {
        let (rows, columns, symmetric) = size;
        let product = ProductShape { batch: 3, rows, columns, depth: 100, symmetric };
        for shape in ProductKernel::ALL.iter().filter_map(|&kernel| TileShape::of(kernel)) {
            let (shape, mut reached) = (TileShape { cluster, ..shape }, Vec::new());
            let length = shape.strip_length(product, multiprocessors);
            // As `cuda/strips.cuh` follows them.
            let [down, across] =
                if rows > columns { [shape.height(), 0] } else { [0, SIDE * shape.pieces] }
                    .map(|it| it as u32);
            let strip = |first: Tile| {
                (0..length as u32).map(move |i| Tile {
                    row: first.row + i * down,
                    column: first.column + i * across,
                })
            };
            for tile in shape.strips(product, length, 700).into_iter().flat_map(strip) {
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

    #[rstest]
    #[case::few_tiles(1, 64, 1)]
    #[case::one_strip_for_each_block(10, 64, 5)]
    #[case::four_strips_for_each_block(100, 64, 13)]
    #[case::deep_tiles(100, 1024, 1)]
    fn shallow_tiles_go_in_strips_that_share_them_out_evenly(
        #[case] batch: usize,
        #[case] short: usize,
        #[case] length: usize,
    ) {
        let product =
            ProductShape { batch, rows: short, columns: 8192, depth: short, symmetric: false };
        let shape = TileShape::of(ProductKernel::Tile64x64).unwrap();
        assert_eq!(shape.strip_length(product, 132), length);
    }
}
