//! Chooses each product's kernel and tiles. It needs only a card's description, so a forecast can too.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::product::simple_grid;
use crate::device::driver::{Gpu, Grid};
use crate::kernel::{ProductShape, Tile, TileShape};
use crate::{Error, ProductKernel, Result, lock};

/// What the choice depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Card {
    pub hopper: bool,
    pub multiprocessors: usize,
}

impl Card {
    pub fn of(gpu: &Gpu) -> Self {
        Self { hopper: gpu.capability == (9, 0), multiprocessors: gpu.multiprocessors }
    }
}

pub(super) struct Tiling {
    /// `None` for the simple kernel, which has no tiles.
    pub shape: Option<TileShape>,
    pub grid: Grid,
    pub tiles: Vec<Tile>,
}

/// Remembers its choices, since the plans of a model's ranks repeat a few shapes.
pub(crate) struct Tiler {
    pub(super) card: Card,
    kernel: ProductKernel,
    known: Mutex<HashMap<(ProductShape, usize), Arc<Tiling>>>,
}

impl Tiler {
    pub fn new(card: Card, kernel: ProductKernel) -> Self {
        Self { card, kernel, known: Mutex::default() }
    }

    pub(super) fn tiling(
        &self,
        product: ProductShape,
        multiprocessors: usize,
    ) -> Result<Arc<Tiling>> {
        if let Some(known) = lock(&self.known).get(&(product, multiprocessors)) {
            return Ok(known.clone());
        }
        let shape = match (self.kernel, self.card.hopper) {
            (ProductKernel::Auto, true) => TileShape::best_for(product, multiprocessors),
            (ProductKernel::Auto | ProductKernel::Simple, _) => None,
            (tiled, true) => TileShape::of(tiled),
            (tiled, false) => {
                return Err(Error::option("product", format!("{tiled} needs Hopper")));
            }
        };
        let (grid, tiles) = shape.map_or((simple_grid(product), Vec::new()), |shape| {
            let (blocks, tiles) = shape.table(product, multiprocessors);
            (Grid { blocks, threads: shape.threads() }, tiles)
        });
        let tiling = Arc::new(Tiling { shape, grid, tiles });
        lock(&self.known).insert((product, multiprocessors), tiling.clone());
        Ok(tiling)
    }
}
