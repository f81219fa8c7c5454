//! Hopper's tensor core, bit for bit.
//!
//! [`block`] is the model, written to be read. [`product`] chains it over whole matrices and is
//! written to be fast; the tests hold it to the model, and both to results recorded on an H100.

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
pub use plain::{DEPTH, block, dot};
