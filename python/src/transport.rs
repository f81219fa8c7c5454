//! A rank's connection to the others: NCCL, or a function of the caller's.

use std::sync::Arc;
use std::time::Duration;

use orthostep::Error;
use orthostep::transport::{self, Exchange, Nccl};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyByteArray;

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
        let time_limit = Duration::try_from_secs_f64(seconds)
            .map_err(|error| PyValueError::new_err(format!("option time_limit: {error}")))?;
        let share = |id: &mut [u8]| {
            let first: PyBackedBytes =
                call_back(|py| Ok(broadcast.bind(py).call1((&*id,))?.extract()?), lost)?;
            id.iter_mut().zip(first.iter()).for_each(|(own, first)| *own = *first);
            Ok(())
        };
        let nccl = py.detach(|| Nccl::connect(&device.0, rank, world_size, time_limit, share));
        Ok(Self(Arc::new(nccl.or_raise()?)))
    }

    /// `exchange` takes what to send and what to fill, each a list of a peer and a bytearray.
    #[staticmethod]
    fn blocking(rank: usize, world_size: usize, exchange: Py<PyAny>) -> Self {
        Self(Arc::new(Blocking { rank, world_size, exchange, failure: Default::default() }))
    }
}

fn lost(cause: String) -> Error {
    Error::Transport(format!("a rank has stalled, exited or failed: {cause}"))
}

struct Blocking {
    rank: usize,
    world_size: usize,
    exchange: Py<PyAny>,
    /// After one, late messages could be taken for those of another exchange.
    failure: std::sync::OnceLock<Error>,
}

impl transport::Transport for Blocking {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn all_to_all(&self, exchange: &Exchange) -> Result<(), Error> {
        self.check()?;
        let sends = exchange.sends.iter().map(|send| Ok((send.peer, exchange.read(send)?)));
        let sends: Vec<(usize, Vec<u8>)> = sends.collect::<Result<_, Error>>()?;
        let swap = |py: Python| {
            let sends: Vec<_> =
                sends.iter().map(|(peer, bytes)| (peer, PyByteArray::new(py, bytes))).collect();
            let empty = |len| PyByteArray::new_with(py, len, |_| Ok(()));
            let receives = exchange.receives.iter().map(|it| Ok((it.peer, empty(it.bytes.len())?)));
            let receives: Vec<_> = receives.collect::<PyResult<_>>()?;
            self.exchange.call1(py, (sends, &receives))?;
            Ok(receives.iter().map(|(_, bytes)| bytes.to_vec()).collect::<Vec<_>>())
        };
        let received = call_back(swap, |cause| self.failure.get_or_init(|| lost(cause)).clone())?;
        exchange
            .receives
            .iter()
            .zip(&received)
            .try_for_each(|(it, bytes)| exchange.write(it, bytes))
    }

    fn check(&self) -> Result<(), Error> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}
