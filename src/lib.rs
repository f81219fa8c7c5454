//! A Muon optimizer that gives the same bits on a Hopper GPU, on a CPU and under every layout.
//!
//! ```
//! use orthostep::{DType, Device, Group, Optimizer, Options, Outcome, Parameter, Preset, Tensor};
//!
//! let device = Device::cpu(); // Or Device::cuda(0)?, for the same bits.
//! let weight = Tensor::zeros(&device, DType::F32, &[2, 3])?;
//! let parameters = vec![Parameter::new("mlp.up.weight", &weight)];
//! let group = Group::new(Options::preset(Preset::Keller), parameters);
//! let mut optimizer = Optimizer::builder(&device).group(group).build()?;
//!
//! let gradient = Tensor::from_f32(&device, DType::F32, &[2, 3], &[9., 0., 0., 0., 1., 0.])?;
//! assert_eq!(optimizer.step(&[Some(&gradient)])?, Outcome::Stepped);
//!
//! // Both directions have moved by about the learning rate, 0.02, though one gradient is nine
//! // times the other.
//! let moved = weight.to_f32()?;
//! assert!([moved[0], moved[4]].iter().all(|w| (-0.025..-0.013).contains(w)));
//! # Ok::<(), orthostep::Error>(())
//! ```
//!
//! For several ranks, give the [`Builder`] a [`transport`] and each [`Parameter`] its [`Sharding`].

// Each module depends only on those before it.
mod error;
mod random;
mod text;

mod options;

mod model;

mod layout;

mod kernel;

mod plan;

mod device;

mod parameter;

pub mod transport;

mod memory;

mod backend;

pub mod gather;

mod checkpoint;

mod optimizer;

/// What the command and the tests are made of. It is not part of the API, and changes freely.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod lab;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use device::{Allocator, Device, Memory, Tensor};
pub use error::{Error, Result};
pub use layout::{Block, Layout, Placement, Sharding};
pub use memory::{Ledger, State};
pub use model::{Attention, Heads, QkClip, Route, Routing, Rows};
pub use optimizer::{Builder, Group, Optimizer, Orthogonalizer, Outcome, Snapshot};
pub use options::{
    AdamW, Coefficients, DType, Iteration, Method, Mode, MomentumForm, Offload, Options, Preset,
    ProductKernel, Scale, Settings,
};
pub use parameter::Parameter;
use sha2::{Digest, Sha256};

/// Nothing here panics while it holds a lock with its data half changed, so poison means nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// SHA-256 of the parts, each after its length, in hexadecimal.
fn digest(parts: &[&[u8]]) -> String {
    let add = |hash: Sha256, part: &&[u8]| {
        hash.chain_update((part.len() as u64).to_le_bytes()).chain_update(part)
    };
    format!("{:x}", parts.iter().fold(Sha256::new(), add).finalize())
}
