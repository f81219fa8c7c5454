//! What a product architecture declares.

use super::Choice;
use crate::op::{BatchShape, Launch, Normalise, Product, StructLayout, Tables, Variant, Work};
use crate::{Error, ProductKernel, Result};

/// All that the choice of a kernel may know of a GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceInfo {
    pub capability: (u32, u32),
    pub multiprocessors: usize,
}

impl DeviceInfo {
    /// Of a multiprocessor. The figures are those of NVIDIA's CUDA C++ Programming Guide.
    pub fn shared_bytes(self) -> usize {
        match self.capability {
            (8, 0 | 7) => 164 << 10,
            (9..=11, _) => 228 << 10,
            _ => 100 << 10,
        }
    }

    /// The most shared memory that each of this many blocks can have. The driver keeps 1 KiB of each.
    pub fn shared_bytes_each(self, blocks: usize) -> usize {
        self.shared_bytes() / blocks - (1 << 10)
    }

    pub fn too_little_shared(self, kernel: &str) -> Error {
        let most = self.shared_bytes_each(1);
        Error::option(
            "stages",
            format!(
                "a block of {kernel} would need more than this card's {most} bytes of shared memory"
            ),
        )
    }
}

/// One batch's iteration, and how it is to be run.
#[derive(Clone, Copy)]
pub(crate) struct Products<'a> {
    /// Never empty.
    pub list: &'a [&'a Product],
    /// The index in the plan of the first.
    pub first: usize,
    /// The operation just before it, if it is that. The first launch may stand for it too.
    pub normalise: Option<&'a Normalise>,
    /// The operations just before it that may run beside it. The first launch may stand for them too.
    pub passes: &'a [&'a Work],
    pub choice: Choice,
    pub device: DeviceInfo,
    /// From `launch.json`.
    pub extra_shared_bytes: usize,
    /// False for a `product.cu` that was exported before `strips.cuh`.
    pub has_strips: bool,
}

impl Products<'_> {
    pub fn shape(&self) -> BatchShape {
        self.list[0].batch_shape()
    }
}

pub(crate) trait Architecture: Sync {
    /// The stem of its main file in `cuda/`.
    fn source(&self) -> &'static str;

    /// The cards that it runs on, in words. Unless it says otherwise, those are all with `mma.sync`.
    fn needs(&self) -> &'static str {
        "Ampere or later"
    }

    fn runs_on(&self, capability: (u32, u32)) -> bool {
        capability >= (8, 0)
    }

    /// Whether a user who asks for this kernel may get one of its own.
    fn offers(&self, kernel: ProductKernel) -> bool;

    /// Whether it can run this batch, and should. If not, a later architecture does.
    fn takes(&self, _products: &Products) -> bool {
        true
    }

    fn launches(&self, products: &Products, tables: &mut Tables) -> Result<Vec<Launch>>;

    /// One launch for these batches, which are consecutive and share no memory, if that would be faster.
    fn mixed_launch(&self, _batches: &[Products], _tables: &mut Tables) -> Option<Launch> {
        None
    }

    /// Of the structs that its kernels are passed.
    fn layouts(&self) -> Vec<StructLayout>;

    /// Every variant that it may launch, with its usual number of stages. The tests compile them.
    #[cfg_attr(not(test), expect(dead_code))]
    fn variants(&self, device: DeviceInfo) -> Vec<Variant>;
}
