//! Hopper's `wgmma` kernels: `cuda/product.cu`, which works in tiles, and `cuda/resident.cu`, which
//! keeps a small matrix's whole iteration on one multiprocessor.

mod estimate;
mod heuristic;
mod mix;
mod shapes;
mod tiles;

use estimate::Estimates;
use heuristic::Strategy;
pub(crate) use shapes::{ResidentShape, TileShape};
use tiles::TileLists;

use super::chain::{COUNTERS_A_LINE, MAX_PRODUCTS, Tile, Unbound};
use super::passes::{PASS_COUNTERS, PassMatrix, Passes, UnboundPasses};
use super::{Architecture, DeviceInfo, Products};
use crate::op::*;
use crate::{DType, ProductKernel, Result};

#[derive(Default)]
pub(super) struct Hopper {
    estimates: Estimates,
    tiles: TileLists,
}

impl Architecture for Hopper {
    fn source(&self) -> &'static str {
        "product"
    }

    fn needs(&self) -> &'static str {
        "Hopper"
    }

    fn runs_on(&self, capability: (u32, u32)) -> bool {
        capability == (9, 0)
    }

    fn offers(&self, kernel: ProductKernel) -> bool {
        matches!(kernel, ProductKernel::Auto | ProductKernel::Resident | ProductKernel::Thin)
            || TileShape::of(kernel).is_some()
    }

    fn launches(&self, products: &Products, tables: &mut Tables) -> Result<Vec<Launch>> {
        // This batch is too large for the thin kernel, so what was said of that one does not apply.
        let choice = Some(products.choice).filter(|it| it.kernel != Some(ProductKernel::Thin));
        let products = &Products { choice: choice.unwrap_or_default(), ..*products };
        let Products { list, first, choice, device, .. } = *products;
        let (batch, operand) = (list[0].batch, list[0].operand);
        // One counter for the tickets, and one for each matrix.
        tables.counters = tables.counters.max(1 + batch);
        let most_blocks = |resident| choice.blocks.unwrap_or(resident * device.multiprocessors);
        let mut tiled = |list: &[&Product], first: usize, shape: TileShape, window, folded| {
            let may_run_passes =
                first == products.first && list.len() > 1 && shape.can_run_passes();
            let works = if may_run_passes { products.passes } else { &[] };
            let passes = (!works.is_empty()).then(|| UnboundPasses::new(works, tables)).flatten();
            // Away from the cache lines that the tiles' counters are polled in.
            let passes = passes.map(|it| (it, (1 + batch).next_multiple_of(COUNTERS_A_LINE)));
            tables.counters = tables.counters.max(passes.map_or(0, |it| it.1 + PASS_COUNTERS));
            let lists = self.tiles.place(&Products { list, ..*products }, shape, tables);
            let tiles = batch * lists.iter().map(|list| list.words.len()).max().unwrap_or(0);
            let clusters = tiles.min(most_blocks(shape.resident()) / shape.cluster).max(1);
            Launch {
                variant: TileShape { runs_passes: passes.is_some(), ..shape }.variant(operand),
                blocks: clusters * shape.cluster,
                parameters: Unbound::tiled(list, &lists, window, folded).with_maps(passes),
                ops: first - passes.map_or(0, |_| works.len())..first + list.len(),
            }
        };

        Ok(match heuristic::strategy(products, &self.estimates)?.0 {
            Strategy::Resident(shape) => {
                let (arguments, ops) = Unbound::resident(products);
                let blocks = batch.min(most_blocks(shape.resident()));
                vec![Launch {
                    variant: shape.variant(operand),
                    blocks,
                    parameters: arguments.with_maps(None),
                    ops,
                }]
            }
            Strategy::Chained { shape, window } => {
                let chains = list.chunks(MAX_PRODUCTS).zip((first..).step_by(MAX_PRODUCTS));
                chains.map(|(list, op)| tiled(list, op, shape, window, shape.can_fold())).collect()
            }
            Strategy::Separate(shapes) => {
                let each = list.chunks(1).zip(first..).zip(shapes);
                each.map(|((one, op), shape)| tiled(one, op, shape, batch, false)).collect()
            }
        })
    }

    fn mixed_launch(&self, batches: &[Products], tables: &mut Tables) -> Option<Launch> {
        mix::launch(batches, &self.estimates, &self.tiles, tables)
    }

    fn layouts(&self) -> Vec<StructLayout> {
        [mix::Mix::layouts(), Tile::layouts(), Passes::layouts(), PassMatrix::layouts()].concat()
    }

    fn variants(&self, _: DeviceInfo) -> Vec<Variant> {
        let of_operand = |operand| {
            let tiles = ProductKernel::ALL.iter().filter_map(|&kernel| TileShape::of(kernel));
            let tiles = tiles.flat_map(|shape| [Some(shape), shape.alone()]).flatten();
            let tiles = tiles.flat_map(|shape| [shape, TileShape { cluster: 2, ..shape }]);
            let with_passes = tiles.clone().filter(|shape| shape.can_run_passes());
            let tiles =
                tiles.chain(with_passes.map(|shape| TileShape { runs_passes: true, ..shape }));
            let sides = [(64, 999), (999, 64), (128, 999), (999, 128)].into_iter();
            let resident = sides.filter_map(|(rows, columns)| ResidentShape::of(rows, columns));
            let tiles = tiles.chain(mix::shapes()).map(move |shape| shape.variant(operand));
            tiles.chain(resident.map(move |shape| shape.variant(operand)))
        };
        [DType::F16, DType::Bf16].into_iter().flat_map(of_operand).collect()
    }
}
