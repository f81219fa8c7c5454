//! Runs plans. The CPU and CUDA backends take the very same ones.

mod bindings;
mod config;
mod cpu;
pub(crate) mod cuda;
mod engine;
mod probe;
mod sources;

pub(crate) use bindings::Bindings;
pub(crate) use config::{KernelConfig, LAUNCH_FILE, LaunchFile};
pub(crate) use engine::{Engine, NO_BAD_TENSOR, Program, Run};
pub(crate) use probe::Arithmetic;
pub(crate) use sources::Sources;
