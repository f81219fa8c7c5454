//! The workbench: whole problems run on any layout, compared with the oracle, and timed.
#![allow(missing_docs, reason = "this is not part of the API")]

mod array;
pub mod bench;
mod ending;
pub mod files;
pub mod forecast;
mod mirror;
mod model;
pub mod parity;
mod problem;
pub(crate) mod quality;
mod rank;
pub mod reference;
mod rig;
mod stored;
pub(crate) mod timeline;
pub(crate) mod trial;
pub(crate) mod tune;
pub mod world;

pub use array::Array;
pub use ending::{Ending, Mismatch, TensorState};
pub use model::{Entry, Model};
pub use problem::{Problem, Step};
pub use rig::Rig;
pub use stored::Stored;
pub use world::World;

pub use crate::plan::Queue;

/// Holds a GPU stream's later work back. The host does not wait.
pub fn pause(device: &crate::Device, time: std::time::Duration) -> crate::Result<()> {
    device.stream().map_or(Ok(()), |stream| stream.pause(time))
}
