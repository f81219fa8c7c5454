//! Notes when each operation of a plan starts and ends.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::driver::Event;
use crate::plan::Queue;
use crate::{Error, Result};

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
