//! Tools for working on kernels and iterations: export, check, dump, tune, and choose an iteration.

mod check;
mod comparator;
mod dump;
mod exact;
mod export;
mod finding;
mod harness;
pub mod matrices;
pub mod minimax;
mod orthogonalize;
mod outputs;
mod passes;
pub mod quality;
pub mod ranking;
mod readback;
mod rules;
mod test_plan;
#[cfg(test)]
mod tests;
mod tune;
mod watchdog;

pub use check::{CheckVerdict, KernelCheck, KernelReport, require_exact, unchecked_edits};
pub use dump::{disassemble, dump_kernels};
pub use export::export_kernels;
pub use orthogonalize::{check_matrix_file, orthogonalize_file};
pub use passes::{PassVerdict, check_passes};
pub use rules::{RULE_KERNELS, check_rules};
pub use tune::{Tuner, batches_to_tune};
