//! The kernels as data: their sources and variants, and which of them a batch takes, with what tiles.
//! `backend::cuda` compiles and launches the result.

mod choice;
mod kit;
mod shapes;
mod sources;
mod tiles;
mod tuning;
mod variant;

pub(crate) use choice::{BatchShape, Card, Choice, Strategy};
pub(crate) use kit::Kit;
#[cfg(feature = "cli")]
pub(crate) use kit::{LAUNCH_FILE, Launching};
pub(crate) use shapes::{ResidentShape, TileShape};
pub(crate) use sources::Sources;
pub(crate) use tiles::{ProductShape, Tile};
#[cfg(feature = "cli")]
pub(crate) use tuning::Tuned;
pub(crate) use tuning::Tuning;
pub(crate) use variant::{Elementwise, Form, Variant};

/// Elements in one block of an elementwise kernel, and so in one block of a sum of squares.
pub(crate) const BLOCK: usize = 4096;
/// Threads in such a block, and so lanes in a sum.
pub(crate) const LANES: usize = 256;
/// The multiprocessors that products leave to exchanges, and that NCCL is kept to.
pub(crate) const EXCHANGE_MULTIPROCESSORS: usize = 8;
/// In one launch of a Hopper product kernel, as in `cuda/chain.cuh`.
pub(crate) const MAX_PRODUCTS: usize = 48;
/// Rows of a consumer, columns of a piece, and depth of a stage.
const SIDE: usize = 64;
