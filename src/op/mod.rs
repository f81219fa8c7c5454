//! The operations that plans are made of. Each kernel has one file here and one of the same name in
//! `cuda/`. The Rust file says what the kernel is passed, what it reads and writes, how it is cut up
//! for offload, and what the CPU backend does in its place.

mod abi;
mod access;
mod elementwise;
mod host;
mod launch;
mod operation;
mod place;
mod scalars;
mod work;

mod adamw;
mod copy;
mod guard;
mod masters;
mod momentum;
mod normalise;
mod norms;
mod product;
mod qk_clip;
mod reduce;
mod sum_squares;
mod transfer;
mod update;

pub(crate) use abi::{CudaType, StructLayout, cuda_struct};
pub(crate) use access::{Access, Buffer};
pub(crate) use adamw::{AdamWScalars, AdamWStep};
pub(crate) use copy::Move;
pub(crate) use elementwise::{BLOCK, BindingPointers, Strides, View};
pub(crate) use guard::Guard;
pub(crate) use host::Host;
pub(crate) use launch::{Addresses, Launch, Tables, Variant};
pub(crate) use masters::FollowWeights;
pub(crate) use momentum::{Momentum, MomentumScalars};
pub(crate) use normalise::Normalise;
pub(crate) use norms::Norms;
pub(crate) use operation::{Operation, StateUse};
pub(crate) use place::{Arena, Matrices, Place, Role, Slot, Span, spans};
pub(crate) use product::{BatchShape, Form, Product, ProductArguments, ProductShape};
pub(crate) use qk_clip::ClipRows;
pub(crate) use reduce::Reduce;
pub(crate) use scalars::StepScalars;
pub(crate) use sum_squares::{SUM_BYTES, SumSquares};
pub use transfer::Message;
pub(crate) use transfer::{Fetch, Messages, Transfer, WriteBack};
pub(crate) use update::Update;
pub(crate) use work::{Work, kernels, shared_layouts};
