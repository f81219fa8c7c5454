//! The operations that plans are made of. Each kernel has one file here and one of the same name in
//! `cuda/`. The Rust file says what the kernel is passed, what it reads and writes, how it is cut up
//! for offload, and what the CPU backend does in its place.

mod abi;
mod access;
mod decision;
mod elementwise;
mod host;
mod launch;
mod operation;
mod place;
mod scalars;
mod work;

mod adamw;
mod ballot;
mod copy;
mod function;
mod grad_norm;
mod guard;
mod hyperball;
mod hyperball_update;
mod line_sums;
mod masters;
mod momentum;
mod normalise;
mod norms;
mod normuon;
mod product;
mod qk_clip;
mod reduce;
mod scale_lines;
mod sum_squares;
mod transfer;
mod transpose;
mod update;
mod upload;
mod verdict;

use std::ops::Range;

pub use transfer::Message;
pub(crate) use {abi::*, access::*, elementwise::*, host::*, launch::*, operation::*, place::*};
pub(crate) use {adamw::*, copy::*, guard::*, masters::*, momentum::*, normalise::*, norms::*};
pub(crate) use {ballot::*, decision::*, upload::*, verdict::*};
pub(crate) use {function::*, scalars::*, scale_lines::*, transpose::*, work::*};
pub(crate) use {grad_norm::*, hyperball::*, hyperball_update::*, line_sums::*, normuon::*};
pub(crate) use {product::*, qk_clip::*, reduce::*, sum_squares::*, transfer::*, update::*};

use crate::Result;
