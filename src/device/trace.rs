//! Notes when each operation of a plan starts and ends.
#![cfg_attr(not(feature = "cli"), allow(dead_code, reason = "only the workbench reads a trace"))]

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::Device;
use super::driver::Event;
use crate::plan::Queue;
use crate::{Error, Result, lock};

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
            (Self::Stream(own), Self::Stream(earlier)) => {
                own.milliseconds_since(earlier).map(f64::from)
            }
            _ => Err(Error::Plan("a trace mixes the host's clock with a GPU's".into())),
        }
    }
}

impl Device {
    /// When the work given so far is done.
    pub(crate) fn now(&self) -> Result<Moment> {
        self.stream().map_or(Ok(Moment::Host(Instant::now())), |stream| {
            stream.timestamp().map(Moment::Stream)
        })
    }

    /// Issues work on `stream`, and notes it if this device has a trace. `label` gives a name and a detail.
    pub(crate) fn traced(
        &self,
        stream: &Self,
        queue: Queue,
        label: impl FnOnce() -> (&'static str, Option<String>),
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(trace) = &self.trace else { return work() };
        let ((name, detail), start) = (label(), stream.now()?);
        work()?;
        let end = stream.now()?;
        lock(trace).push(Traced { queue, name, detail, start, end });
        Ok(())
    }
}
