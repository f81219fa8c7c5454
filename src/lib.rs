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

// The lab looks inside the engine, so a build without it leaves some of the engine unused.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

// Each module depends only on those before it.
mod util;
mod error;
mod random;
mod text;
mod options;
mod model;
mod layout;
mod op;
mod rule;
mod product;
mod plan;
mod device;
mod parameter;
pub mod transport;
mod memory;
mod backend;
pub mod gather;
mod checkpoint;
mod optimizer;

#[cfg(feature = "cli")]
mod inspect;

/// What the command and the tests are made of. It is not part of the API, and changes freely.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod lab;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

/// For the tests' simulation of faults. They are not part of the API.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use inspect::{DiskCall, intercept_disk};

pub use device::{Allocator, Device, Memory, Tensor};
pub use error::{Error, Result};
pub use layout::{Block, Layout, Placement, Sharding};
pub use memory::{Ledger, State};
pub use model::{Attention, Heads, Kind, QkClip, Reason, Route, Routing, Rows, Split};
/// For the Python package. It is not part of the API.
#[doc(hidden)]
pub use optimizer::try_kernels;
pub use optimizer::{Builder, Group, Optimizer, Orthogonalizer, Outcome, Snapshot};
pub use options::{
    AdamW, Coefficients, DType, Iteration, Method, Mode, MomentumForm, NorMuonAxis, Offload,
    Options, Preset, ProductKernel, Scale, Settings, TensorCore,
};
pub use parameter::Parameter;
