//! Roughly how many cycles an iteration takes in each way of running it. The constants are fitted to the
//! times of about 200 batches on an H100, with sides from 40 to 24576, so that they rank the ways as those do.

use super::shapes::{ResidentShape, SIDE, TileShape};
use crate::Iteration;
use crate::op::{BatchShape, ProductShape};
use crate::product::Products;
use crate::product::memo::Memo;

/// A cost with a fixed part, and a part that grows with something.
struct Cost(f64, f64);

impl Cost {
    fn of(&self, size: f64) -> f64 {
        self.0 + self.1 * size
    }
}

/// Beside the stages: drawing and reporting a ticket, and storing a piece of 64 by 64.
const TICKET: f64 = 840.0;
const PIECE: f64 = 630.0;
/// From a tile's last stage to the first of a tile that waits for it, in one launch and across two. They
/// grow with the pieces that a consumer stores.
const DEPENDENCY: Cost = Cost(1380.0, 540.0);
const LAUNCH: Cost = Cost(2330.0, 1120.0);
/// What the host takes to issue a launch.
const HOST_LAUNCH: f64 = 8000.0;
/// For each 64 of a resident matrix's short side: its squares, and each slice of its long side.
const RESIDENT: Cost = Cost(3490.0, 2920.0);
/// The normalising kernel's launch, and each of its elements.
const NORMALISE: Cost = Cost(5250.0, 1.0 / 215.0);

/// One matrix's tiles of a product.
#[derive(Clone, Copy)]
struct Tiles {
    count: f64,
    /// What a multiprocessor spends on all of them, when the card is full.
    busy: f64,
    /// The stages of the average one and of the longest, when it is not.
    average: f64,
    longest: f64,
}

impl Tiles {
    /// Until the last tile of this many matrices is finished, if all may start at once.
    fn waves(self, matrices: f64, blocks: f64) -> f64 {
        self.longest.max((matrices * self.count / blocks).ceil() * self.average)
    }
}

/// The products of the default iteration, each with how often it comes. The batch's own are not used,
/// so that `kernels check` gets the same kernel for any first few of them.
fn usual_products(BatchShape { batch, rows, columns }: BatchShape) -> [(ProductShape, f64); 3] {
    let (short, long) = (rows.min(columns), rows.max(columns));
    let square = ProductShape { batch, rows: short, columns: short, depth: short, symmetric: true };
    let (gram, apply) = (
        ProductShape { depth: long, ..square },
        ProductShape { rows, columns, symmetric: false, ..square },
    );
    let [oblong, squares] =
        if Iteration::default().uses_gram(rows, columns) { [2.0, 14.0] } else { [5.0, 5.0] };
    [(gram, oblong), (square, squares), (apply, oblong)]
}

#[derive(Default)]
pub(super) struct Estimates {
    /// The key ends with the length of a strip.
    tiles: Memo<(TileShape, ProductShape, usize), Tiles>,
}

impl Estimates {
    /// Less the normalising kernel, whose work it does.
    pub fn resident(products: &Products, shape: ResidentShape) -> f64 {
        let BatchShape { batch, rows, columns } = products.shape();
        let alone = shape.boxes as f64 * RESIDENT.of(rows.max(columns).div_ceil(SIDE) as f64);
        let turns = batch.div_ceil(products.device.multiprocessors) as f64;
        let overlapped = if shape.resident() > 1 { (0.67 * turns).max(1.0) } else { turns };
        alone * overlapped - NORMALISE.of((batch * rows * columns) as f64)
    }

    /// A product takes as long as the batch's tiles keep the card busy, or as one matrix's tiles take
    /// with their wait, whichever is longer. Where those are close, it takes a little more than either.
    pub fn chained(&self, products: &Products, shape: TileShape) -> f64 {
        let (batch, multiprocessors) =
            (products.shape().batch as f64, products.device.multiprocessors as f64);
        let (pieces, resident) = ((shape.consumers * shape.pieces) as f64, shape.resident() as f64);
        // Without folding, most of a symmetric result is stored twice.
        let BatchShape { rows, columns, .. } = products.shape();
        let mirroring = if shape.can_fold() || rows.min(columns) <= 256 { 1.0 } else { 1.09 };
        let cycles = |product: ProductShape| {
            let tiles = self.tiles(shape, product, products.device.multiprocessors);
            // Two blocks of a multiprocessor may both draw a tile, though others are idle.
            let crowded = (resident - 1.0) * (batch * tiles.count / multiprocessors + 0.3).min(1.0);
            let crowding = crowded * (430.0 * pieces + 0.45 * tiles.longest);
            let alone = tiles.waves(1.0, multiprocessors * resident)
                + crowding
                + DEPENDENCY.of(shape.pieces as f64);
            ((mirroring * batch * tiles.busy / multiprocessors).powi(5) + alone.powi(5)).powf(0.2)
        };
        usual_products(products.shape())
            .map(|(product, times)| times * cycles(product))
            .iter()
            .sum()
    }

    /// With a launch for each product, in whichever of these shapes suits it.
    pub fn separate(&self, products: &Products, shapes: &[TileShape]) -> (Vec<TileShape>, f64) {
        let (batch, multiprocessors) =
            (products.shape().batch as f64, products.device.multiprocessors as f64);
        let timed = |product: ProductShape, shape: TileShape| {
            let tiles = self.tiles(shape, product, products.device.multiprocessors);
            let work = tiles
                .waves(batch, multiprocessors * shape.resident() as f64)
                .max(1.17 * batch * tiles.busy / multiprocessors);
            (shape, work + LAUNCH.of(shape.pieces as f64))
        };
        let best = |product| fastest(shapes.iter().map(|&shape| timed(product, shape)));
        let usual = usual_products(products.shape());
        let on_card = usual.iter().filter_map(|&(product, times)| Some(times * best(product)?.1));
        let on_host = usual.iter().map(|(_, times)| times * HOST_LAUNCH);
        let chosen = products.list.iter().filter_map(|product| Some(best(product.shape())?.0));
        (chosen.collect(), on_card.sum::<f64>().max(on_host.sum()))
    }

    fn tiles(&self, shape: TileShape, product: ProductShape, multiprocessors: usize) -> Tiles {
        let strip = shape.strip_length(product, multiprocessors);
        self.tiles.get((shape, ProductShape { batch: 0, ..product }, strip), || {
            let list = shape.tiles(product, product.rows);
            let stages = list.iter().map(|&tile| shape.cycles(product, tile) as f64);
            let (count, all) = (list.len() as f64, stages.clone().sum::<f64>());
            let pieces = list.iter().flat_map(|&tile| shape.pieces(product, tile)).sum::<usize>();
            let overheads = TICKET * count / strip as f64 + PIECE * pieces as f64;
            let busy = 1.26 * all + overheads / shape.resident() as f64;
            Tiles {
                count,
                busy,
                average: 1.22 * all / count,
                longest: 1.22 * stages.fold(0.0, f64::max),
            }
        })
    }
}

pub(super) fn fastest<T>(timed: impl Iterator<Item = (T, f64)>) -> Option<(T, f64)> {
    timed.min_by(|a, b| a.1.total_cmp(&b.1))
}
