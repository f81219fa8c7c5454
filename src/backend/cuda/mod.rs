//! The CUDA backend.

pub(crate) mod cache;
mod decision;
mod launches;
pub(crate) mod lowering;
pub(crate) mod nvrtc;
mod runner;
mod table;

pub(super) use decision::DecisionKernels;
pub(super) use launches::Launches;
pub(super) use runner::Runner;
pub(super) use table::BindingTable;
