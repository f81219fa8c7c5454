//! Models, the inputs and results of a run on one, and forecasts of its cost.

mod array;
mod built_in;
mod description;
mod experts;
pub mod files;
pub mod forecast;
pub(crate) mod h100;
mod load;
mod problem;
mod result;
mod saved;
mod workloads;

pub use array::Array;
pub use description::{Entry, Model, TensorPlace};
pub use problem::Problem;
pub use result::{Mismatch, RunResult, TensorState};
pub use saved::SavedModel;
pub use workloads::{Shape, Workloads};
