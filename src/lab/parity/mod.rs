//! The parity sweep: every rank's weights and state against the oracle's, with no tolerance.

mod cases;
mod check;
mod cost;
#[cfg(test)]
mod faults;
mod oracle_checkpoint;
mod own_models;
pub mod reference;
mod shrink;

pub use cases::{Case, Sweep, Variation};
pub use check::{ParityCheck, ParityTarget};
pub use shrink::shrink;
