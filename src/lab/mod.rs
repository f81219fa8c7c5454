//! The workbench: whole problems run on any layout, compared with the oracle, and timed.
#![allow(missing_docs, reason = "this is not part of the API")]

mod array;
pub mod bench;
pub mod files;
pub mod forecast;
mod model;
pub mod parity;
mod problem;
mod rank;
pub mod reference;
mod snapshot;
pub mod world;

pub use array::Array;
pub use model::{Entry, Model};
pub use problem::{Problem, Step};
pub use snapshot::{Mismatch, Snapshot, TensorState};
pub use world::World;
