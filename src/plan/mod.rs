//! A step as data. The planner is a pure function from tensors, options and a rank to a [`Plan`]:
//! that rank's operations, each on a stream, with what it waits for. Plans name slots, never
//! addresses, and never branch.

mod batch;
mod builder;
mod check;
mod chunks;
mod class;
mod distribution;
mod evict;
mod graph;
mod job;
mod limits;
mod matrix;
mod mix;
mod orthogonalize;
mod overlap;
mod pieces;
mod planner;
mod reduce;
mod request;
mod schedule;
mod sections;
mod stages;
mod staging;
mod state;
mod step;
#[cfg(test)]
mod tests;
mod traffic;
mod unassembled;

pub(crate) use check::check;
pub use graph::Queue;
pub(crate) use graph::{ALIGNMENT_BYTES, Op, Plan};
pub(crate) use orthogonalize::plan_orthogonalize;
pub(crate) use reduce::plan_reduce;
pub(crate) use request::{Request, TensorSpec};
pub(crate) use schedule::Schedule;
pub(crate) use state::{Bank, Location, StateMap};
