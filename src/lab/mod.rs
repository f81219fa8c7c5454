//! What the command and the tests are built from. Each folder depends only on those before it.
#![allow(missing_docs, reason = "this is not part of the API")]

pub mod model;

pub mod launch;

pub mod bench;

pub mod parity;

pub(crate) mod workbench;

pub use bench::{BenchFixture, pause};
pub use launch::RankRunner;
pub use model::{Array, Entry, Model, Problem, RunResult, files, forecast};
pub use parity::reference;

pub use crate::inspect::Queue;
