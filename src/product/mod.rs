//! The kernels that multiply matrices. Each architecture owns its configurations, its limits, its
//! choice among them and its launch arguments. No choice changes a bit.

mod architecture;
mod choice;
pub(crate) mod hopper;
mod simple;
mod tuning;

pub(crate) use architecture::{Architecture, DeviceInfo, Products};
pub(crate) use choice::Choice;
pub(crate) use tuning::{Tuned, Tuning};

/// The multiprocessors that products leave to exchanges, and that NCCL is kept to.
pub(crate) const EXCHANGE_MULTIPROCESSORS: usize = 8;

/// The fastest first. A batch takes the first that offers its kernel and runs on its card.
pub(crate) fn architectures() -> Vec<Box<dyn Architecture>> {
    vec![Box::<hopper::Hopper>::default(), Box::new(simple::Simple)]
}
