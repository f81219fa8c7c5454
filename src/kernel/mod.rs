//! The kernels as data: which variants exist, their sources, and the tiles that a product takes.
//! Everything here is a pure function. `backend::cuda` compiles and launches the result.

mod tiles;
mod variant;

pub(crate) use tiles::{ProductShape, Tile, TileShape};
#[cfg(feature = "cli")]
pub(crate) use variant::sources_digest;
pub(crate) use variant::{Elementwise, Form, HEADERS, Variant};

/// Elements in one block of an elementwise kernel, and so in one block of a sum of squares.
pub(crate) const BLOCK: usize = 4096;
/// Threads in such a block, and so lanes in a sum.
pub(crate) const LANES: usize = 256;
/// The multiprocessors that products leave to exchanges, and that NCCL is kept to.
pub(crate) const EXCHANGE_MULTIPROCESSORS: usize = 8;
