//! The default heuristic: which kernel a batch takes, and in how many launches.

use std::fmt;

use super::estimate::{Estimates, fastest};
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
/// Past this many of the largest tiles for each block, a chain of those is the fastest.
const FULL_TILES: f64 = 4.0;

pub(super) enum Strategy {
    Resident(ResidentShape),
    /// All the products in one launch.
    Chained {
        shape: TileShape,
        window: usize,
    },
    /// A launch for each product, each with its shape.
    Separate(Vec<TileShape>),
}

/// The fastest of what the user's choice allows, with its estimate. So no shape is far from its neighbours.
pub(super) fn strategy(products: &Products, estimates: &Estimates) -> Result<(Strategy, f64)> {
    let Products { list, choice, extra_shared_bytes, .. } = *products;
    let BatchShape { rows, columns, .. } = products.shape();
    let may_reside = choice.kernel.and_then(TileShape::of).is_none() && list.len() <= MAX_PRODUCTS;
    let Some(usual) = ResidentShape::of(rows, columns).filter(|_| may_reside) else {
        return tiled(products, estimates);
    };
    let resident = Estimates::resident(products, usual);
    if choice.kernel != Some(ProductKernel::Resident)
        && let Ok((tiled, cycles)) = tiled(products, estimates)
        && cycles < resident
    {
        return Ok((tiled, cycles));
    }
    let stages = choice.stages.unwrap_or(usual.stages);
    match (ResidentShape { stages, extra_shared_bytes, ..usual }) {
        shape if shape.resident() > 0 => Ok((Strategy::Resident(shape), resident)),
        shape => Err(too_large(&"resident", shape.shared_bytes())),
    }
}

fn tiled(products: &Products, estimates: &Estimates) -> Result<(Strategy, f64)> {
    let Products { choice, device, .. } = *products;
    let BatchShape { batch, rows, columns } = products.shape();
    let (side, shapes) = (rows.min(columns), allowed_shapes(products)?);
    // One matrix's tiles of a symmetric product, for each block.
    let share = |shape: TileShape| {
        let square =
            ProductShape { batch, rows: side, columns: side, depth: side, symmetric: true };
        (shape.tiles(square, side).len() * shape.cluster) as f64
            / (device.multiprocessors * shape.resident()) as f64
    };
    let largest = shapes[shapes.len() - 1];
    let is_full = batch > 1 && side > 256 && batch as f64 * share(largest) >= FULL_TILES;
    // Hiding passes gains more than a better tile would.
    let hides = !products.passes.is_empty() && batch as f64 * share(largest) >= 1.0;
    let mut chainable = if is_full { vec![largest] } else { shapes.clone() };
    if !is_full && choice.stages.is_none() {
        chainable.extend(shapes.iter().filter_map(|shape| shape.alone()));
    }
    chainable.retain(|shape| !hides || shape.can_run_passes());
    let timed = chainable.into_iter().map(|shape| (shape, estimates.chained(products, shape)));
    let (mut shape, cycles) = fastest(timed).unwrap_or((largest, f64::INFINITY));

    if choice.window.map_or(!is_full && !hides, |window| window == 0) {
        let (shapes, separate) = estimates.separate(products, &shapes);
        if choice.window.is_some() || separate < cycles {
            return Ok((Strategy::Separate(shapes), separate));
        }
    }
    let usual_window = ((WINDOW_TILES / share(shape)).ceil() as usize).max(2);
    let pairs = side >= PAIRED_SIDE && batch as f64 * share(shape) >= WINDOW_TILES;
    shape.cluster = choice.cluster.unwrap_or(1 + usize::from(pairs));
    let window = even_window(batch, choice.window.unwrap_or(usual_window));
    Ok((Strategy::Chained { shape, window }, cycles))
}

/// The tiles that the user's choice allows and that fit, from the smallest to the largest. Never empty.
fn allowed_shapes(products: &Products) -> Result<Vec<TileShape>> {
    let Products { choice, extra_shared_bytes, .. } = *products;
    let given = choice.kernel.filter(|&kernel| TileShape::of(kernel).is_some());
    let kernels = given.as_ref().map_or(ProductKernel::ALL, std::slice::from_ref).iter();
    let adjusted = kernels.filter_map(|&kernel| TileShape::of(kernel)).map(|usual| {
        let stages = choice.stages.unwrap_or(usual.stages);
        TileShape { cluster: choice.cluster.unwrap_or(1), stages, extra_shared_bytes, ..usual }
    });
    let (fitting, others): (Vec<_>, Vec<_>) = adjusted.partition(|shape| shape.resident() > 0);
    match others.first() {
        Some(other) if fitting.is_empty() => Err(too_large(other, other.shared_bytes())),
        _ => Ok(fitting),
    }
}

fn too_large(name: &dyn fmt::Display, bytes: usize) -> Error {
    let reason = format!(
        "a block of {name} would need {bytes} bytes of shared memory, and 232448 is the most"
    );
    Error::option("stages", reason)
}
