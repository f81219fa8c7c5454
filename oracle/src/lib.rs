//! The reference for orthostep: one Muon step on whole `ndarray` tensors, to the last bit.
//!
//! This crate knows nothing of plans, shards or tiles. Each function is one formula of
//! `docs/numerics.md`, in the same words, and every backend must reproduce its bits.
//!
//! Values are held as `f32` whatever their storage type. [`Format::round`] marks each place where
//! one is narrowed.

mod clip;
mod compare;
mod format;
mod iteration;
mod normalise;
mod qk_clip;
mod reduce;
mod spectrum;
mod split;
mod state;
mod step;
mod tables;
pub mod tensor_core;
pub mod truth;
mod variants;

pub use clip::{clip_factor, gradient_norm};
pub use compare::{Difference, compare};
pub use format::Format;
pub use iteration::{Iteration, Method, orthogonalize, orthogonalize_on};
pub use qk_clip::{Heads, qk_clip};
pub use reduce::reduce;
pub use spectrum::singular_values;
pub use split::{Bands, Split};
pub use state::{Rule, State};
pub use step::{AdamW, Matrices, Muon, Scale, Weight, guard};
pub use tables::Table;
pub use variants::{NorMuon, Variants};
