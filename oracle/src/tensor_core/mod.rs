//! NVIDIA's tensor cores, bit for bit.
//!
//! [`TensorCore::block`] is the model, written to be read. [`TensorCore::product`] chains it over
//! whole matrices and is written to be fast; the tests hold it to the model, and the model to results
//! recorded on the cards. The free functions are Hopper's.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod fast;
mod panel;
mod plain;
mod portable;
#[cfg(target_arch = "x86_64")]
mod vector;

pub use fast::{Part, Simd, product, product_with};
pub use plain::{DEPTH, TensorCore, block, dot};
