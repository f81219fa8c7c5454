//! The kernels that multiply matrices. Each architecture owns its configurations, its limits, its
//! choice among them and its launch arguments. No choice changes a bit.

mod architecture;
mod chain;
mod choice;
pub(crate) mod hopper;
mod memo;
mod mma;
mod passes;
mod simple;
mod thin;
mod tuning;

pub(crate) use architecture::{Architecture, DeviceInfo, Products};
pub(crate) use choice::Choice;
pub(crate) use tuning::{Tuned, Tuning};

/// The multiprocessors that products leave to exchanges, and that NCCL is kept to.
pub(crate) const EXCHANGE_MULTIPROCESSORS: usize = 8;

/// The fastest first. A batch takes the first that offers its kernel, runs on its card and takes it.
pub(crate) fn architectures() -> Vec<Box<dyn Architecture>> {
    vec![
        Box::new(thin::Thin),
        Box::<hopper::Hopper>::default(),
        Box::<mma::Mma>::default(),
        Box::new(simple::Simple),
    ]
}
