//! What a product architecture declares.

use super::Choice;
use crate::op::{Launch, Normalise, Product, StructLayout, Tables, Variant};
use crate::{ProductKernel, Result};

/// All that the choice of a kernel may know of a GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceInfo {
    pub capability: (u32, u32),
    pub multiprocessors: usize,
}

/// One batch's iteration, and how it is to be run.
pub(crate) struct Products<'a> {
    /// Never empty.
    pub list: &'a [&'a Product],
    /// The index in the plan of the first.
    pub first: usize,
    /// The operation just before it, if it is that. The first launch may stand for it too.
    pub normalise: Option<&'a Normalise>,
    pub choice: Choice,
    pub device: DeviceInfo,
    /// From `launch.json`.
    pub extra_shared_bytes: usize,
}

pub(crate) trait Architecture: Sync {
    /// The cards that it runs on, in words.
    fn needs(&self) -> &'static str;

    fn runs_on(&self, capability: (u32, u32)) -> bool;

    /// Whether a user who asks for this kernel may get one of its own.
    fn offers(&self, kernel: ProductKernel) -> bool;

    fn launches(&self, products: &Products, tables: &mut Tables) -> Result<Vec<Launch>>;

    /// Of the structs that its kernels are passed.
    fn layouts(&self) -> Vec<StructLayout>;

    /// Every variant that it may launch, with its usual number of stages. The tests compile them.
    #[cfg_attr(not(test), expect(dead_code))]
    fn variants(&self) -> Vec<Variant>;
}
