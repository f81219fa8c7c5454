//! `cuda/product_mma.cu`: a chain of products with `mma.sync`, in square tiles.

use std::sync::Arc;

use super::chain::{
    BAND_ROWS, Buffers, MAX_PRODUCTS, TileList, Unbound, even_window, tiles_in_bands,
};
use super::memo::Memo;
use super::{Architecture, Choice, DeviceInfo, Products};
use crate::op::*;
use crate::{DType, ProductKernel, Result};

/// The sides of a tile, each with the blocks whose registers fit on a multiprocessor.
const TILES: [(usize, usize); 3] = [(128, 2), (64, 3), (32, 3)];
/// Fewer cannot hide a load, and more gain nothing.
const STAGES: std::ops::RangeInclusive<usize> = 3..=4;
/// Tiles that a window should have of each product, for each block. With fewer, tiles wait for their
/// operands. With more, those have left L2.
const WINDOW_TILES: usize = 3;
const THREADS: usize = 128;

#[derive(Default)]
pub(super) struct Mma {
    /// By a tile's side and a band's rows.
    tiles: Memo<(ProductShape, [usize; 2]), Arc<[u64]>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Config {
    tile: usize,
    depth: usize,
    stages: usize,
    /// Blocks on a multiprocessor.
    resident: usize,
    extra_shared_bytes: usize,
}

impl Config {
    /// As many blocks on a multiprocessor as fit, with the deepest stages that let them. `None` if what was chosen does not fit at all.
    fn new(
        tile: usize,
        choice: Choice,
        device: DeviceInfo,
        extra_shared_bytes: usize,
    ) -> Option<Self> {
        let (_, most) = TILES.into_iter().find(|it| it.0 == tile)?;
        let depths =
            choice.depth.map_or(if tile == 32 { vec![128] } else { vec![64, 32] }, |it| vec![it]);
        let stages = choice.stages.map_or(STAGES, |stages| stages..=stages);
        let configs = (1..=most).rev().flat_map(|resident| {
            let stages = stages.clone().rev();
            let with_depth = move |&depth| {
                stages.clone().map(move |stages| Self {
                    tile,
                    depth,
                    stages,
                    resident,
                    extra_shared_bytes,
                })
            };
            depths.iter().flat_map(with_depth)
        });
        configs.into_iter().find(|it| it.shared_bytes() <= device.shared_bytes_each(it.resident))
    }

    /// The ring or the finished tile, and the job.
    fn shared_bytes(self) -> usize {
        let Self { tile, depth, stages, .. } = self;
        2 * (2 * stages * tile * depth).max(tile * (tile + 8)) + 128 + self.extra_shared_bytes
    }

    fn variant(self, operand: DType) -> Variant {
        let Self { tile, depth, stages, resident, .. } = self;
        let numbers =
            [("TILE", tile), ("DEPTH", depth), ("STAGES", stages), ("RESIDENT", resident)];
        let shape = format!("{tile}x{tile}x{depth}");
        Variant {
            product_kernel: Some(format!("mma.sync {shape}")),
            ..Variant::product(
                ("product_mma", shape),
                operand,
                &numbers,
                [THREADS, self.shared_bytes()],
            )
        }
    }
}

/// Of one matrix's symmetric product.
fn symmetric_tiles(side: usize, tile: usize) -> usize {
    side.div_ceil(tile) * (side.div_ceil(tile) + 1) / 2
}

/// The largest tile that gives every multiprocessor one of each product.
fn default_tile(BatchShape { batch, rows, columns }: BatchShape, device: DeviceInfo) -> usize {
    let fills =
        |&tile: &usize| batch * symmetric_tiles(rows.min(columns), tile) >= device.multiprocessors;
    TILES.map(|it| it.0).into_iter().find(fills).unwrap_or(32)
}

impl Architecture for Mma {
    fn source(&self) -> &'static str {
        "product_mma"
    }

    fn offers(&self, kernel: ProductKernel) -> bool {
        matches!(kernel, ProductKernel::Auto | ProductKernel::Mma | ProductKernel::Thin)
    }

    fn launches(&self, products: &Products, tables: &mut Tables) -> Result<Vec<Launch>> {
        let Products { list, first, choice, device, extra_shared_bytes, .. } = *products;
        // Numbers that name no kernel may have been tuned for another.
        let choice =
            if choice.kernel == Some(ProductKernel::Mma) { choice } else { Choice::default() };
        let shape @ BatchShape { batch, rows, columns } = products.shape();
        let tile = choice.tile.unwrap_or_else(|| default_tile(shape, device));
        let config = Config::new(tile, choice, device, extra_shared_bytes);
        let config = config.ok_or_else(|| device.too_little_shared("mma"))?;
        let most_blocks = choice.blocks.unwrap_or(config.resident * device.multiprocessors);
        let usual_window =
            (WINDOW_TILES * most_blocks).div_ceil(symmetric_tiles(rows.min(columns), tile));
        let (window, chain_len) = match choice.window.unwrap_or(usual_window.max(2)) {
            0 => (batch, 1),
            window => (even_window(batch, window), MAX_PRODUCTS),
        };

        tables.counters = tables.counters.max(1 + batch);
        let band_rows = choice.band_rows.unwrap_or(BAND_ROWS);
        let launch = |(list, first): (&[&Product], usize)| {
            let place = |product: &&Product| {
                let shape = ProductShape { batch: 0, ..product.shape() };
                let make = || {
                    tiles_in_bands(shape, [tile; 2], band_rows)
                        .into_iter()
                        .map(bytemuck::must_cast)
                        .collect()
                };
                let words = tables.share(&self.tiles.get((shape, [tile, band_rows]), make));
                TileList { words, strip: 1 }
            };
            let lists: Vec<_> = list.iter().map(place).collect();
            let tiles = batch * lists.iter().map(|list| list.words.len()).sum::<usize>();
            Launch {
                variant: config.variant(list[0].operand),
                blocks: tiles.min(most_blocks),
                parameters: Unbound::tiled(list, &lists, window, false).with_buffers(),
                ops: first..first + list.len(),
            }
        };
        Ok(list.chunks(chain_len).zip((first..).step_by(chain_len)).map(launch).collect())
    }

    fn layouts(&self) -> Vec<StructLayout> {
        Buffers::layouts()
    }

    fn variants(&self, device: DeviceInfo) -> Vec<Variant> {
        let configs = TILES.map(|(tile, _)| Config::new(tile, Choice::default(), device, 0));
        configs
            .into_iter()
            .flatten()
            .flat_map(|it| [DType::F16, DType::Bf16].map(|operand| it.variant(operand)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    /// `cuda_mma_equals_the_simple_kernel` runs each of these on whatever card it has.
    #[rstest]
    #[case::sm_80((8, 0), [[32, 4, 2], [64, 3, 3], [128, 3, 3]])]
    #[case::sm_86((8, 6), [[32, 3, 2], [32, 4, 3], [128, 3, 2]])]
    #[case::sm_89((8, 9), [[32, 3, 2], [32, 4, 3], [128, 3, 2]])]
    #[case::sm_100((10, 0), [[64, 3, 2], [64, 4, 3], [128, 4, 3]])]
    #[case::sm_120((12, 0), [[32, 3, 2], [32, 4, 3], [128, 3, 2]])]
    fn each_card_has_its_depth_stages_and_blocks(
        #[case] capability: (u32, u32),
        #[case] expected: [[usize; 3]; 3],
    ) {
        let device = DeviceInfo { capability, multiprocessors: 100 };
        let configs =
            TILES.map(|(tile, _)| Config::new(tile, Choice::default(), device, 0).unwrap());
        assert_eq!(configs.map(|it| [it.depth, it.stages, it.resident]), expected);
    }
}
