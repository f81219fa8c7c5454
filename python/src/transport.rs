//! A rank's connection to the others: a communicator of our own, or the caller's process group.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use orthostep::transport::{self, Exchange, Message, Nccl, Watchdog};
use orthostep::{Error, Memory};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::device::Device;
use crate::error::{OrRaise, call_back};

/// A transport.
#[pyclass(frozen, module = "orthostep._native")]
pub struct Transport(pub Arc<dyn transport::Transport>);

#[pymethods]
impl Transport {
    /// `broadcast` takes bytes, and returns those of rank 0.
    #[staticmethod]
    fn nccl(
        py: Python,
        device: &Device,
        rank: usize,
        world_size: usize,
        seconds: f64,
        broadcast: Py<PyAny>,
    ) -> PyResult<Self> {
        let time_limit = duration(seconds)?;
        let share = |id: &mut [u8]| {
            let first: PyBackedBytes =
                call_back(|py| Ok(broadcast.bind(py).call1((&*id,))?.extract()?), lost)?;
            id.iter_mut().zip(first.iter()).for_each(|(own, first)| *own = *first);
            Ok(())
        };
        let nccl = py.detach(|| Nccl::connect(&device.0, rank, world_size, time_limit, share));
        Ok(Self(Arc::new(nccl.or_raise()?)))
    }

    /// `link` is a `Link` of `_links.py`. With `seconds`, a watchdog aborts it at that time limit.
    #[staticmethod]
    fn linked(
        py: Python,
        rank: usize,
        world_size: usize,
        link: Py<PyAny>,
        seconds: Option<f64>,
    ) -> PyResult<Self> {
        let watched = link.clone_ref(py);
        let start = |limit| Watchdog::start(limit, || Ok(()), move || abort(&watched)).or_raise();
        let watchdog = seconds.map(duration).transpose()?.map(start).transpose()?;
        Ok(Self(Arc::new(Linked { rank, world_size, link, watchdog, failure: OnceLock::new() })))
    }
}

/// The memory of an exchange, which lives at least as long as this does.
#[pyclass(frozen, module = "orthostep._native")]
pub struct ExchangeBuffer(Memory);

#[pymethods]
impl ExchangeBuffer {
    #[getter]
    fn address(&self) -> u64 {
        self.0.address()
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.len()
    }
}

fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|error| PyValueError::new_err(format!("option time_limit: {error}")))
}

fn lost(cause: String) -> Error {
    Error::Transport(format!("a rank has stalled, exited or failed: {cause}"))
}

/// There is a failure to report already, so one of this call is only shown.
fn abort(link: &Py<PyAny>) {
    Python::try_attach(|py| {
        link.call_method0(py, "abort").map_err(|error| error.write_unraisable(py, None)).ok();
    });
}

struct Linked {
    rank: usize,
    world_size: usize,
    link: Py<PyAny>,
    watchdog: Option<Watchdog>,
    /// After one, late messages could be taken for those of another exchange.
    failure: OnceLock<Error>,
}

impl Linked {
    fn call(&self, work: impl FnOnce(Python) -> PyResult<Py<PyAny>>) -> Result<(), Error> {
        self.watchdog.iter().try_for_each(Watchdog::check)?;
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        call_back(|py| work(py).map(drop), |cause| self.failure.get_or_init(|| lost(cause)).clone())
    }
}

impl transport::Transport for Linked {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn all_to_all(&self, exchange: &Exchange) -> Result<(), Error> {
        let plain = |messages: &[Message]| -> Vec<_> {
            messages.iter().map(|it| (it.peer, it.bytes.start, it.bytes.end)).collect()
        };
        let (buffer, stream) =
            (ExchangeBuffer(exchange.memory.clone()), exchange.device.raw_stream());
        let arguments = (buffer, stream, plain(exchange.sends), plain(exchange.receives));
        let queue = || self.call(|py| self.link.call_method1(py, "exchange", arguments));
        match &self.watchdog {
            Some(watchdog) => watchdog.watch(exchange.device, queue),
            None => queue(),
        }
    }

    fn check(&self) -> Result<(), Error> {
        self.call(|py| self.link.call_method0(py, "check"))
    }

    fn abort(&self, reason: &str) {
        self.failure.get_or_init(|| Error::Transport(reason.into()));
        abort(&self.link);
    }
}
