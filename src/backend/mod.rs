//! Runs plans. The CPU and CUDA backends take the very same ones.

mod bindings;
mod config;
mod copies;
mod cpu;
pub(crate) mod cuda;
mod decider;
mod engine;
mod probe;
mod sources;

pub(crate) use bindings::Bindings;
pub(crate) use config::{KernelConfig, LAUNCH_FILE, LaunchFile};
pub(crate) use copies::{CopyStreams, PendingCopy};
pub(crate) use decider::{ClipTables, Decider};
pub(crate) use engine::{Engine, Program, Run};
pub(crate) use probe::Arithmetic;
pub(crate) use sources::Sources;
