//! Notes when each operation of a plan starts and ends, for our timelines and for NVIDIA's profilers.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::driver::Event;
use crate::plan::Queue;
use crate::{Error, Result};

/// Runs `work` inside an NVTX range, by which Nsight shows and selects the kernels that it launches.
pub(crate) fn in_range<T>(name: &'static str, work: impl FnOnce() -> T) -> T {
    nvtx::range_push!("{name}");
    let result = work();
    nvtx::range_pop!();
    result
}

pub(crate) type Trace = Arc<Mutex<Vec<Traced>>>;

pub(crate) struct Traced {
    pub queue: Queue,
    pub name: &'static str,
    pub detail: Option<String>,
    pub start: Moment,
    pub end: Moment,
}

pub(crate) enum Moment {
    Host(Instant),
    Stream(Event),
}

impl Moment {
    /// Both must have passed, and in the same place.
    pub fn milliseconds_since(&self, earlier: &Self) -> Result<f64> {
        match (self, earlier) {
            (Self::Host(own), Self::Host(earlier)) => Ok(1e3 * (*own - *earlier).as_secs_f64()),
            (Self::Stream(own), Self::Stream(start)) => Ok(own.milliseconds_since(start)?.into()),
            _ => Err(Error::Plan("a trace mixes the host's clock with a GPU's".into())),
        }
    }
}
