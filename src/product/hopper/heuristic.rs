//! The default heuristic: which kernel a batch takes, and in how many launches.

use std::fmt;

use super::shapes::{ResidentShape, TileShape};
use crate::op::{BatchShape, ProductShape};
use crate::product::Products;
use crate::product::chain::{MAX_PRODUCTS, even_window};
use crate::{Error, ProductKernel, Result};

/// From this short side on, the loads that a pair of blocks saves outweigh its waste on the diagonal.
const PAIRED_SIDE: usize = 2048;
/// Tiles that a window should have of each product, for each block. With fewer, tiles wait for their
/// operands. With more, those have left L2.
const WINDOW_TILES: f64 = 2.5;
/// A chain takes the first of these that gives every block a tile of each product. If none does, a
/// launch for each product is faster.
const CHAINED: [ProductKernel; 3] =
    [ProductKernel::Tile128x256, ProductKernel::Tile128x128, ProductKernel::Tile64x64];
/// Elements that one multiprocessor streams in the time that a launch for each product takes.
const LONE_RESIDENT_ELEMENTS: usize = 3 << 16;

pub(super) enum Strategy {
    Resident(ResidentShape),
    /// All the products in one launch.
    Chained {
        shape: TileShape,
        window: usize,
    },
    /// A launch for each product, with whichever of these shapes suits it.
    Separate(Vec<TileShape>),
}

pub(super) fn strategy(products: &Products) -> Result<Strategy> {
    let Products { list, choice, device, extra_shared_bytes, .. } = *products;
    let BatchShape { batch, rows, columns } = list[0].batch_shape();
    let pays = 4 * batch >= device.multiprocessors || rows * columns <= LONE_RESIDENT_ELEMENTS;
    let wanted = match choice.kernel.unwrap_or(ProductKernel::Auto) {
        ProductKernel::Auto | ProductKernel::Thin => pays,
        kernel => kernel == ProductKernel::Resident,
    };
    let resident =
        ResidentShape::of(rows, columns).filter(|_| wanted && list.len() <= MAX_PRODUCTS);
    let Some(usual) = resident else { return tiled(products, batch, rows.min(columns)) };
    let stages = choice.stages.unwrap_or(usual.stages);
    match (ResidentShape { stages, extra_shared_bytes, ..usual }) {
        shape if shape.resident() > 0 => Ok(Strategy::Resident(shape)),
        shape => Err(too_large(&"resident", shape.shared_bytes())),
    }
}

fn tiled(products: &Products, batch: usize, side: usize) -> Result<Strategy> {
    let Products { choice, device, extra_shared_bytes, .. } = *products;
    let given = choice.kernel.filter(|&kernel| TileShape::of(kernel).is_some());
    let shapes = |kernels: &[ProductKernel]| {
        let kernels = given.as_ref().map_or(kernels, std::slice::from_ref).iter();
        let adjusted = kernels.filter_map(|&kernel| TileShape::of(kernel)).map(|usual| {
            let stages = choice.stages.unwrap_or(usual.stages);
            TileShape { cluster: choice.cluster.unwrap_or(1), stages, extra_shared_bytes, ..usual }
        });
        let (fitting, others): (Vec<_>, Vec<_>) = adjusted.partition(|shape| shape.resident() > 0);
        match others.last() {
            Some(other) if fitting.is_empty() => Err(too_large(other, other.shared_bytes())),
            _ => Ok(fitting),
        }
    };
    // One matrix's tiles of a symmetric product, for each block.
    let share = |shape: &TileShape| {
        let square =
            ProductShape { batch, rows: side, columns: side, depth: side, symmetric: true };
        (shape.tiles(square, side).len() * shape.cluster) as f64
            / (device.multiprocessors * shape.resident()) as f64
    };

    let chained = shapes(&CHAINED)?;
    let filling = chained.iter().find(|shape| batch > 1 && batch as f64 * share(shape) >= 1.0);
    let mut shape = *filling.unwrap_or(&chained[chained.len() - 1]);
    let usual_window = ((WINDOW_TILES / share(&shape)).ceil() as usize).max(2);
    let pairs = side >= PAIRED_SIDE && batch as f64 * share(&shape) >= WINDOW_TILES;
    shape.cluster = choice.cluster.unwrap_or(1 + usize::from(pairs));
    Ok(match choice.window.unwrap_or(filling.map_or(0, |_| usual_window)) {
        0 => Strategy::Separate(shapes(ProductKernel::ALL)?),
        window => Strategy::Chained { shape, window: even_window(batch, window) },
    })
}

fn too_large(name: &dyn fmt::Display, bytes: usize) -> Error {
    let reason = format!(
        "a block of {name} would need {bytes} bytes of shared memory, and 232448 is the most"
    );
    Error::option("stages", reason)
}
