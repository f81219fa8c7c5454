//! Where tensors live and work runs: the CPU, or one stream of a GPU.

pub(crate) mod driver;
mod handle;
pub(crate) mod host;
mod library;
mod memory;
mod tensor;
pub(crate) mod trace;
mod transfer;

pub use handle::{Allocator, Device, Memory};
pub(crate) use library::{Library, LibrarySpec, c_functions};
pub use tensor::Tensor;
