//! An NCCL communicator, none of whose calls waits without a limit.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::thread;
use std::time::Duration;

use super::sys::{Api, Config, Handle, SUCCESS, Status, UINT8, UniqueId};
use crate::device::driver::{Gpu, Stream};
use crate::product::EXCHANGE_MULTIPROCESSORS;
use crate::transport::{Exchange, Watchdog};
use crate::{Error, Result};

/// Destroying and aborting may wait for the other ranks of the host, which need not be closing and
/// may be frozen. After this long, that goes on in the background.
const CLOSE_LIMIT: Duration = Duration::from_secs(10);

/// After a call that starts work, poll [`Self::is_ready`]. Dropping it ends its kernels.
pub(super) struct Communicator {
    api: &'static Api,
    gpu: &'static Gpu,
    handle: usize,
    registered_buffers: usize,
    /// Whether it is being closed in good order.
    is_closing: bool,
}

impl Communicator {
    pub fn start(gpu: &'static Gpu, id: UniqueId, rank: usize, world_size: usize) -> Result<Self> {
        let (api, mut config) = (Api::get()?, Config::nonblocking(EXCHANGE_MULTIPROCESSORS));
        let (mut handle, start) = (std::ptr::null_mut(), api.functions.ncclCommInitRankConfig);
        let (rank, world_size) = (rank as c_int, world_size as c_int);
        // SAFETY: the pointers are to live values, which NCCL is done with when it returns.
        let start = || Ok(unsafe { start(&mut handle, world_size, id, rank, &mut config) });
        let status = gpu.enter(start)?;
        api.checked("ncclCommInitRankConfig", status)?;
        Ok(Self { api, gpu, handle: handle as usize, registered_buffers: 0, is_closing: false })
    }

    /// Whether the last call has finished. A failure of any earlier one shows here too.
    pub fn is_ready(&self) -> Result<bool> {
        let mut status = SUCCESS;
        // SAFETY: the communicator is alive, and the pointer is to a live integer.
        let asked = unsafe {
            (self.api.functions.ncclCommGetAsyncError)(self.handle as Handle, &mut status)
        };
        self.api.checked("ncclCommGetAsyncError", asked)?;
        self.api.checked("NCCL", status).map(|()| status == SUCCESS)
    }

    /// The work is on the stream once the communicator is ready again.
    pub fn exchange(&mut self, exchanges: &[Exchange], stream: &Stream) -> Result<()> {
        let (api, nccl) = (self.api, &self.api.functions);
        let (handle, stream) = (self.handle as Handle, stream.raw().cast());
        let messages = |exchange: &Exchange| {
            for send in exchange.sends {
                let (from, peer) = (exchange.memory.address_of(&send.bytes)?, send.peer as c_int);
                // SAFETY: the bytes are within the memory, which outlasts the work on this stream.
                api.checked("ncclSend", unsafe {
                    (nccl.ncclSend)(from as _, send.bytes.len(), UINT8, peer, handle, stream)
                })?;
            }
            for receive in exchange.receives {
                let (to, peer) =
                    (exchange.memory.address_of(&receive.bytes)?, receive.peer as c_int);
                // SAFETY: as above.
                api.checked("ncclRecv", unsafe {
                    (nccl.ncclRecv)(to as _, receive.bytes.len(), UINT8, peer, handle, stream)
                })?;
            }
            Ok(())
        };
        self.gpu.enter(|| {
            // SAFETY: the group is ended below on this thread, whatever happens in it.
            api.checked("ncclGroupStart", unsafe { (nccl.ncclGroupStart)() })?;
            let queued = exchanges.iter().try_for_each(messages);
            // SAFETY: this ends the group started above.
            queued.and(api.checked("ncclGroupEnd", unsafe { (nccl.ncclGroupEnd)() }))
        })
    }

    /// Returns the handle that deregisters the buffer.
    pub fn register(&mut self, addresses: &Range<u64>) -> Result<usize> {
        let registry = self.api.registry.as_ref().ok_or_else(|| self.api.too_old_to_register())?;
        let (start, len) = (addresses.start as Handle, (addresses.end - addresses.start) as usize);
        let mut handle = std::ptr::null_mut();
        // SAFETY: the communicator is alive, and the pointer is to a live handle.
        let register = |handle| unsafe {
            (registry.ncclCommRegister)(self.handle as Handle, start, len, handle)
        };
        self.gpu.enter(|| self.api.checked("ncclCommRegister", register(&raw mut handle)))?;
        if handle.is_null() {
            return Err(Error::driver("ncclCommRegister", "NCCL's settings turn it off"));
        }
        self.registered_buffers += 1;
        Ok(handle as usize)
    }

    /// NCCL waits here for an answer from each peer that has mapped the buffer.
    pub fn deregister(&mut self, buffer: usize, watchdog: &Watchdog) -> Result<()> {
        let Some(registry) = &self.api.registry else { return Ok(()) };
        // SAFETY: the pool hands a buffer back only once. If the wait below is cut short, the buffer
        // still counts as registered, so the communicator is never freed.
        let answer = self.in_background("ncclCommDeregister", move |handle| unsafe {
            (registry.ncclCommDeregister)(handle, buffer as Handle)
        })?;
        watchdog.wait_until("deregistering a buffer", || match answer.try_recv() {
            Ok(result) => result.map(|()| true),
            Err(TryRecvError::Empty) => Ok(false),
            Err(ended) => Err(Error::driver("ncclCommDeregister", ended)),
        })?;
        self.registered_buffers -= 1;
        Ok(())
    }

    /// A send is done on its stream as soon as NCCL's proxy thread can take it over. An abort would
    /// drop what that thread has yet to send. Destroying waits for it, which finalizing does not.
    pub fn close(mut self) {
        self.is_closing = true;
    }

    /// For the calls that block even on a communicator that otherwise does not.
    fn in_background(
        &self,
        name: &'static str,
        call: impl FnOnce(Handle) -> Status + Send + 'static,
    ) -> Result<Receiver<Result<()>>> {
        let (&Self { api, gpu, handle, .. }, (sender, answer)) = (self, channel());
        let run = move || {
            sender
                .send(gpu.enter_beside_captures(|| api.checked(name, call(handle as Handle))))
                .ok()
        };
        let thread = thread::Builder::new().name("orthostep-nccl".into()).spawn(run);
        thread.map(|_| answer).map_err(|error| Error::driver("starting a thread", error))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let (nccl, is_closing) = (&self.api.functions, self.is_closing);
        let registry = self.api.registry.as_ref().filter(|_| self.registered_buffers > 0);
        // SAFETY: this is the communicator's last use.
        let end = move |handle| unsafe {
            match registry {
                // Freeing a communicator that has registered buffers reads its proxy's state after
                // freeing that. Revoking ends the kernels too, and leaves the memory taken.
                Some(registry) => (registry.ncclCommRevoke)(handle, 0),
                None if is_closing => (nccl.ncclCommDestroy)(handle),
                None => (nccl.ncclCommAbort)(handle),
            }
        };
        match self.in_background("closing NCCL", end) {
            Ok(answer) => drop(answer.recv_timeout(CLOSE_LIMIT)),
            // Its kernels must end even if no thread can be started.
            Err(_) => drop(self.gpu.enter(|| Ok(end(self.handle as Handle)))),
        }
    }
}
