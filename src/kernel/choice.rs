//! Which product kernel a batch takes, and how it is launched: by rule, unless the user says otherwise.
//! No choice changes a bit.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{MAX_PRODUCTS, ProductShape, ResidentShape, TileShape};
use crate::options::require;
use crate::{Error, ProductKernel, Result};

const BAND_ROWS: usize = 2048;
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

/// What the rule needs to know of a GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Card {
    pub hopper: bool,
    pub multiprocessors: usize,
}

/// Matrices that are iterated together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct BatchShape {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
}

/// As a tuning table or `launch.json` has it. What is not given goes by the rule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with kernel, stages, cluster, band_rows, window or blocks"
)]
pub(crate) struct Choice {
    pub kernel: Option<ProductKernel>,
    pub stages: Option<usize>,
    pub cluster: Option<usize>,
    pub band_rows: Option<usize>,
    /// The matrices that go through a chain's products together. 0 is a launch for each product.
    pub window: Option<usize>,
    /// The most in a grid.
    pub blocks: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Strategy {
    Simple,
    Resident(ResidentShape),
    /// All the products in one launch.
    Chained {
        shape: TileShape,
        window: usize,
    },
    /// A launch for each product, with whichever of these shapes suits it.
    Separate(Vec<TileShape>),
}

impl Choice {
    pub fn of(kernel: ProductKernel) -> Self {
        Self {
            kernel: Some(kernel).filter(|&kernel| kernel != ProductKernel::Auto),
            ..Self::default()
        }
    }

    /// Takes what is not given from another choice, unless that is one for another kernel.
    pub fn or(self, other: Self) -> Self {
        if self.kernel.zip(other.kernel).is_some_and(|(own, other)| own != other) {
            return self;
        }
        Self {
            kernel: self.kernel.or(other.kernel),
            stages: self.stages.or(other.stages),
            cluster: self.cluster.or(other.cluster),
            band_rows: self.band_rows.or(other.band_rows),
            window: self.window.or(other.window),
            blocks: self.blocks.or(other.blocks),
        }
    }

    pub fn validate(self) -> Result<()> {
        for (name, value, least, most) in [
            ("stages", self.stages, 2, 32),
            ("cluster", self.cluster, 1, 2),
            ("band_rows", self.band_rows, 64, 1 << 31),
            ("window", self.window, 0, 1 << 22),
            ("blocks", self.blocks, 1, 1 << 16),
        ] {
            let value = value.unwrap_or(least);
            require(
                name,
                value,
                (least..=most).contains(&value),
                &format!("from {least} to {most}"),
            )?;
        }
        Ok(())
    }

    pub fn band_rows(self) -> usize {
        self.band_rows.unwrap_or(BAND_ROWS)
    }

    /// For a batch whose iteration has this many products.
    pub fn strategy(
        self,
        batch: BatchShape,
        products: usize,
        card: Card,
        extra_shared_bytes: usize,
    ) -> Result<Strategy> {
        let kernel = self.kernel.unwrap_or(ProductKernel::Auto);
        match (kernel, card.hopper) {
            (ProductKernel::Simple, _) | (ProductKernel::Auto, false) => {
                return Ok(Strategy::Simple);
            }
            (_, false) => return Err(Error::option("product", format!("{kernel} needs Hopper"))),
            _ => {}
        }
        let BatchShape { batch, rows, columns } = batch;
        let pays = 4 * batch >= card.multiprocessors || rows * columns <= LONE_RESIDENT_ELEMENTS;
        let wanted = kernel == ProductKernel::Resident || (kernel == ProductKernel::Auto && pays);
        if let Some(usual) =
            ResidentShape::of(rows, columns).filter(|_| wanted && products <= MAX_PRODUCTS)
        {
            let shape = ResidentShape {
                stages: self.stages.unwrap_or(usual.stages),
                extra_shared_bytes,
                ..usual
            };
            let fits = shape.resident() > 0;
            return fits
                .then_some(Strategy::Resident(shape))
                .ok_or_else(|| too_large(&"resident", shape.shared_bytes()));
        }

        self.tiled(batch, rows.min(columns), card, extra_shared_bytes)
    }

    fn tiled(
        self,
        batch: usize,
        side: usize,
        card: Card,
        extra_shared_bytes: usize,
    ) -> Result<Strategy> {
        let given = self.kernel.filter(|&kernel| TileShape::of(kernel).is_some());
        let shapes = |kernels: &[ProductKernel]| {
            let usual = given
                .as_ref()
                .map_or(kernels, std::slice::from_ref)
                .iter()
                .filter_map(|&kernel| TileShape::of(kernel));
            let adjusted = usual.map(|usual| TileShape {
                cluster: self.cluster.unwrap_or(1),
                stages: self.stages.unwrap_or(usual.stages),
                extra_shared_bytes,
                ..usual
            });
            let (fitting, others): (Vec<_>, Vec<_>) =
                adjusted.partition(|shape| shape.resident() > 0);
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
                / (card.multiprocessors * shape.resident()) as f64
        };

        let chained = shapes(&CHAINED)?;
        let filling = chained.iter().find(|shape| batch > 1 && batch as f64 * share(shape) >= 1.0);
        let mut shape = *filling.unwrap_or(&chained[chained.len() - 1]);
        let usual_window = ((WINDOW_TILES / share(&shape)).ceil() as usize).max(2);
        let pairs = side >= PAIRED_SIDE && batch as f64 * share(&shape) >= WINDOW_TILES;
        shape.cluster = self.cluster.unwrap_or(1 + usize::from(pairs));
        Ok(match self.window.unwrap_or(filling.map_or(0, |_| usual_window)) {
            0 => Strategy::Separate(shapes(ProductKernel::ALL)?),
            // A small last window would have its tiles wait, so the others share it out.
            window => Strategy::Chained { shape, window: batch.div_ceil((batch / window).max(1)) },
        })
    }
}

fn too_large(name: &dyn fmt::Display, bytes: usize) -> Error {
    let reason = format!(
        "a block of {name} would need {bytes} bytes of shared memory, and 232448 is the most"
    );
    Error::option("stages", reason)
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { kernel, stages, cluster, band_rows, window, blocks } = self;
        let numbers = [
            ("stages", stages),
            ("cluster", cluster),
            ("band_rows", band_rows),
            ("window", window),
            ("blocks", blocks),
        ];
        write!(f, "{}", kernel.unwrap_or(ProductKernel::Auto))?;
        numbers.iter().try_for_each(|(name, value)| {
            value.map_or(Ok(()), |value| write!(f, ", {name} {value}"))
        })
    }
}

impl fmt::Display for BatchShape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}x{}x{}", self.batch, self.rows, self.columns)
    }
}
