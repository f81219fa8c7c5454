//! `cuda/thin.cu`: the whole iteration of a matrix with a very short side, in one thread block.

use super::chain::{MAX_PRODUCTS, Unbound};
use super::{Architecture, Choice, DeviceInfo, Products};
use crate::op::*;
use crate::{DType, ProductKernel, Result};

/// Each padded short side, with the width of its slices and the blocks whose registers fit on a multiprocessor.
const SHAPES: [[usize; 3]; 4] = [[16, 512, 2], [32, 256, 2], [48, 256, 1], [64, 128, 1]];
/// The warps that stream X.
const STREAMING_WARPS: usize = 8;
/// With a longer side than this, a few matrices are faster in tiles, unless they are very thin.
const MAX_LONE_SIDE: usize = 2560;
const MAX_LONE_SIDE_ON_HOPPER: usize = 1792;
/// More gain nothing.
const MAX_STAGES: usize = 8;

pub(super) struct Thin;

#[derive(Clone, Copy)]
struct Config {
    short: usize,
    width: usize,
    tall: bool,
    stages: usize,
    /// Blocks on a multiprocessor.
    resident: usize,
    extra_shared_bytes: usize,
}

impl Config {
    /// Two blocks share a multiprocessor if the batch needs that and they fit. `None` if not even one does.
    fn new(
        shape: BatchShape,
        stages: Option<usize>,
        device: DeviceInfo,
        extra_shared_bytes: usize,
    ) -> Option<Self> {
        let BatchShape { batch, rows, columns } = shape;
        let [short, width, most] = SHAPES.into_iter().find(|it| it[0] >= rows.min(columns))?;
        let (tall, most) = (rows > columns, if batch > device.multiprocessors { most } else { 1 });
        let stages = stages.map_or(2..=MAX_STAGES, |stages| stages..=stages).rev();
        let mut configs = (1..=most).rev().flat_map(|resident| {
            stages.clone().map(move |stages| Self {
                short,
                width,
                tall,
                stages,
                resident,
                extra_shared_bytes,
            })
        });
        configs.find(|it| it.shared_bytes() <= device.shared_bytes_each(it.resident))
    }

    fn of(products: &Products) -> Option<Self> {
        let Products { choice, device, extra_shared_bytes, .. } = *products;
        let stages = choice.stages.filter(|_| choice.kernel == Some(ProductKernel::Thin));
        Self::new(products.shape(), stages, device, extra_shared_bytes)
    }

    /// Four squares and the slices, each row with eight values of padding.
    fn shared_bytes(self) -> usize {
        let Self { short, width, stages, .. } = self;
        let slice = if self.tall { width * (short + 8) } else { short * (width + 8) };
        2 * (4 * short * (short + 8) + stages * slice) + self.extra_shared_bytes
    }

    fn variant(self, operand: DType) -> Variant {
        let Self { short, width, tall, stages, resident, .. } = self;
        // One more for each block of 16 by 16 in the lower triangle.
        let warps = STREAMING_WARPS + short / 16 * (short / 16 + 1) / 2;
        let numbers = [
            ("SHORT", short),
            ("WIDTH", width),
            ("TALL", tall.into()),
            ("STAGES", stages),
            ("RESIDENT", resident),
        ];
        let shape = format!("{short} {}", if tall { "tall" } else { "wide" });
        Variant {
            product_kernel: Some("mma.sync thin".into()),
            is_resident: true,
            ..Variant::product(
                ("thin", shape),
                operand,
                &numbers,
                [32 * warps, self.shared_bytes()],
            )
        }
    }
}

impl Architecture for Thin {
    fn source(&self) -> &'static str {
        "thin"
    }

    fn offers(&self, kernel: ProductKernel) -> bool {
        matches!(kernel, ProductKernel::Auto | ProductKernel::Mma | ProductKernel::Thin)
    }

    fn takes(&self, products: &Products) -> bool {
        let Products { list, choice, device, .. } = *products;
        let BatchShape { batch, rows, columns } = products.shape();
        let has_resident = device.capability == (9, 0) && choice.kernel != Some(ProductKernel::Mma);
        let longest = if has_resident { MAX_LONE_SIDE_ON_HOPPER } else { MAX_LONE_SIDE };
        let is_busy = 4 * batch >= device.multiprocessors || rows.max(columns) <= longest;
        let pays = match rows.min(columns) {
            ..=32 => true,
            33..=48 => is_busy,
            _ => is_busy && !has_resident,
        };
        // A choice that says more than the kernel is meant for one with tiles.
        let names_only_a_kernel = choice == Choice { kernel: choice.kernel, ..Choice::default() };
        let wanted = match choice.kernel {
            Some(ProductKernel::Thin) => rows.min(columns) <= SHAPES[SHAPES.len() - 1][0],
            _ => names_only_a_kernel && pays && Config::of(products).is_some(),
        };
        wanted && list.len() <= MAX_PRODUCTS
    }

    fn launches(&self, products: &Products, _: &mut Tables) -> Result<Vec<Launch>> {
        let config =
            Config::of(products).ok_or_else(|| products.device.too_little_shared("thin"))?;
        let (arguments, ops) = Unbound::resident(products);
        let blocks = products.shape().batch.min(products.choice.blocks.unwrap_or(usize::MAX));
        let variant = config.variant(products.list[0].operand);
        Ok(vec![Launch { variant, blocks, parameters: arguments.with_buffers(), ops }])
    }

    fn layouts(&self) -> Vec<StructLayout> {
        Vec::new()
    }

    fn variants(&self, device: DeviceInfo) -> Vec<Variant> {
        let sides = SHAPES.into_iter().flat_map(|[short, ..]| [[short, 999], [999, short]]);
        let shapes = sides
            .flat_map(|[rows, columns]| [1, 999].map(|batch| BatchShape { batch, rows, columns }));
        let configs = shapes.filter_map(|shape| Config::new(shape, None, device, 0));
        configs
            .flat_map(|it| [DType::F16, DType::Bf16].map(|operand| it.variant(operand)))
            .collect()
    }
}
