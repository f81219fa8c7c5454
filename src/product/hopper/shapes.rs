//! The compile-time configurations of the two Hopper product kernels.

use std::fmt;

use crate::op::Variant;
use crate::{DType, ProductKernel};

/// Rows of a consumer, columns of a piece, and depth of a stage.
pub(super) const SIDE: usize = 64;
/// What each thread must start with, for `setmaxnreg` in `cuda/product.cu` to add up.
const REGISTERS_TO_MOVE: usize = 168;
const BOX_BYTES: usize = SIDE * SIDE * 2;
/// The barriers, padded to the boxes' alignment. The driver keeps as much again for each block.
const BARRIER_BYTES: usize = 1024;
const MULTIPROCESSOR_SHARED_BYTES: usize = 228 << 10;

/// How many such blocks share a multiprocessor, if their registers allow `most`. 0 if none fits.
fn resident(shared_bytes: usize, most: usize) -> usize {
    most.min(MULTIPROCESSOR_SHARED_BYTES / (shared_bytes + BARRIER_BYTES))
}

/// Of `cuda/product.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TileShape {
    pub consumers: usize,
    pub pieces: usize,
    pub cluster: usize,
    pub stages: usize,
    /// Whether its spare warps run `cuda/passes.cuh`.
    pub runs_passes: bool,
    /// Whether it takes several batches, as `cuda/mix.cuh` has them.
    pub is_mixed: bool,
    pub extra_shared_bytes: usize,
}

impl TileShape {
    pub fn of(kernel: ProductKernel) -> Option<Self> {
        let (consumers, pieces, stages) = match kernel {
            ProductKernel::Tile64x64 => (1, 1, 6),
            ProductKernel::Tile64x128 => (1, 2, 4),
            ProductKernel::Tile128x128 => (2, 2, 6),
            ProductKernel::Tile128x192 => (2, 3, 4),
            ProductKernel::Tile128x256 => (2, 4, 4),
            _ => return None,
        };
        Some(Self {
            consumers,
            pieces,
            cluster: 1,
            stages,
            runs_passes: false,
            is_mixed: false,
            extra_shared_bytes: 0,
        })
    }

    /// If two such blocks share a multiprocessor, the same with twice the stages, so that one has it alone.
    pub fn alone(self) -> Option<Self> {
        Some(Self { stages: 2 * self.stages, ..self })
            .filter(|it| self.resident() == 2 && it.resident() == 1)
    }

    /// Whether its consumers take registers from the other roles, which then are a whole warpgroup.
    pub fn moves_registers(self) -> bool {
        self.consumers == 2 && self.pieces > 2
    }

    /// Whether it can be given passes. Smaller tiles are for batches with too little work to hide any.
    pub fn can_run_passes(self) -> bool {
        self.consumers == 2 && self.can_fold()
    }

    /// Whether no tile crosses a multiple of 256, so that symmetric matrices can be stored folded.
    pub fn can_fold(self) -> bool {
        self.pieces != 3
    }

    pub fn threads(self) -> usize {
        128 * self.consumers + if self.moves_registers() || self.runs_passes { 128 } else { 64 }
    }

    /// The stages, and two outgoing boxes a consumer.
    pub fn shared_bytes(self) -> usize {
        let boxes = self.stages * (self.consumers + self.pieces) + 2 * self.consumers;
        boxes * BOX_BYTES + BARRIER_BYTES + self.extra_shared_bytes
    }

    pub fn resident(self) -> usize {
        resident(self.shared_bytes(), 2 / self.consumers)
    }

    pub fn variant(self, operand: DType) -> Variant {
        let Self { consumers, pieces, cluster, stages, .. } = self;
        let sizes = [("CONSUMERS", consumers), ("MAX_PIECES", pieces), ("CLUSTER", cluster)];
        let kind = [("PASSES", self.runs_passes.into()), ("MIXED", self.is_mixed.into())];
        let numbers =
            [&sizes[..], &kind, &[("STAGES", stages), ("RESIDENT", self.resident())]].concat();
        let block = [self.threads(), self.shared_bytes()];
        Variant {
            product_kernel: Some(format!("wgmma {self}")),
            registers: self.moves_registers().then_some(REGISTERS_TO_MOVE),
            ..Variant::product(("product", self.to_string()), operand, &numbers, block)
        }
    }
}

impl fmt::Display for TileShape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}x{}", SIDE * self.consumers, SIDE * self.pieces)?;
        f.write_str(if self.cluster > 1 { " in pairs" } else { "" })?;
        f.write_str(if self.is_mixed { " on mixed shapes" } else { "" })?;
        f.write_str(if self.runs_passes { " with passes" } else { "" })
    }
}

/// Of `cuda/resident.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ResidentShape {
    pub boxes: usize,
    pub tall: bool,
    pub stages: usize,
    pub extra_shared_bytes: usize,
}

impl ResidentShape {
    /// `None` if the symmetric matrices would not fit.
    pub fn of(rows: usize, columns: usize) -> Option<Self> {
        let boxes = rows.min(columns).div_ceil(SIDE);
        let (tall, stages) = (rows > columns, 4 + boxes);
        (boxes <= 2).then_some(Self { boxes, tall, stages, extra_shared_bytes: 0 })
    }

    pub fn threads(self) -> usize {
        128 * self.boxes + 64
    }

    /// Four squares, and the slices.
    pub fn shared_bytes(self) -> usize {
        let boxes = self.boxes * (4 * self.boxes + self.stages);
        boxes * BOX_BYTES + BARRIER_BYTES + self.extra_shared_bytes
    }

    pub fn resident(self) -> usize {
        resident(self.shared_bytes(), 3 / self.boxes)
    }

    pub fn variant(self, operand: DType) -> Variant {
        let sizes = [("BOXES", self.boxes), ("TALL", self.tall.into())];
        let numbers = [sizes, [("STAGES", self.stages), ("RESIDENT", self.resident())]].concat();
        let block = [self.threads(), self.shared_bytes()];
        Variant {
            product_kernel: Some("wgmma resident".into()),
            is_resident: true,
            ..Variant::product(("resident", self.to_string()), operand, &numbers, block)
        }
    }
}

impl fmt::Display for ResidentShape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", SIDE * self.boxes, if self.tall { "tall" } else { "wide" })
    }
}
