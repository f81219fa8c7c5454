//! Ranks that are processes, connected by NCCL.

mod buffers;
mod communicator;
mod sys;

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use communicator::Communicator;
use sys::{Api, UniqueId, needs_cuda};

use super::segments::{Cursor, Pool, Receipt, Registrar};
use super::{Exchange, Registration, Transport, Watchdog};
use crate::util::lock;
use crate::{Device, Error, Memory, Result};

/// Does what [`Nccl::registering`] does, for the command and for Python too.
const REGISTER_VARIABLE: &str = "ORTHOSTEP_NCCL_REGISTER";

/// The transport between processes, each with one GPU.
///
/// Exchanges are queued on a stream. A thread watches them, and aborts the communicator when a peer
/// fails or one of them outlasts the time limit, so that nothing waits on that stream for ever.
pub struct Nccl {
    shared: Arc<Shared>,
    /// The buffers to register, and how far that has come. `None` unless it was asked for.
    segments: Option<(Pool, Cursor)>,
    rank: usize,
    world_size: usize,
}

struct Shared {
    /// `None` once it is aborted or closed.
    communicator: Arc<Mutex<Option<Communicator>>>,
    watchdog: Watchdog,
    /// Set once a buffer could not be registered.
    fell_back: OnceLock<()>,
}

impl Nccl {
    /// Connects the ranks. Only they take part. `broadcast` must replace every rank's bytes with
    /// those of rank 0. `time_limit` must allow for the longest that one rank may lag behind, as when
    /// it saves a checkpoint.
    pub fn connect(
        device: &Device,
        rank: usize,
        world_size: usize,
        time_limit: Duration,
        broadcast: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let gpu = device.gpu().ok_or_else(needs_cuda)?;
        crate::error::require("rank", rank, rank < world_size, &format!("below {world_size}"))?;
        let registers = std::env::var_os(REGISTER_VARIABLE).unwrap_or_default();
        if !["", "0", "1"].iter().any(|known| registers == *known) {
            let reason = format!("must be 0 or 1, not {}", registers.to_string_lossy());
            return Err(Error::option(REGISTER_VARIABLE, reason));
        }
        let api = Api::get()?;
        let mut id = if rank == 0 { api.unique_id(gpu)? } else { UniqueId([0; 128]) };
        broadcast(&mut id.0)?;

        let shared = Arc::new(Shared::watching(
            Communicator::start(gpu, id, rank, world_size)?,
            time_limit,
        )?);
        shared
            .with_communicator(|it| shared.watchdog.wait_until("connecting", || it.is_ready()))?;
        let nccl = Self { shared, segments: None, rank, world_size };
        Ok(if registers == "1" { nccl.registering() } else { nccl })
    }

    /// Takes exchange buffers from NCCL and registers them, which can save it a copy. Otherwise they
    /// come from the device's allocator. If NCCL refuses, or is older than 2.28.9, the buffers stay
    /// unregistered, and a line on standard error and [`Transport::registration`] say so.
    #[must_use]
    pub fn registering(mut self) -> Self {
        self.segments.get_or_insert_with(|| {
            let pool = Pool::default();
            (pool.clone(), pool.join(self.shared.clone()))
        });
        self
    }

    /// The version and the path of the library that would be used.
    pub fn library() -> Result<(&'static str, &'static std::path::Path)> {
        Api::get().map(|api| (api.version.as_str(), api.path.as_path()))
    }

    /// [`Transport::register`], done as the benchmark's baseline does it.
    pub(crate) fn register_by_snapshot(&self) -> Result<()> {
        self.segments.iter().try_for_each(|(_, cursor)| cursor.catch_up_by_snapshot())
    }
}

/// NCCL's errors seldom say what is nearly always their cause.
fn blame_a_rank(error: Error) -> Error {
    match error {
        Error::Driver { .. } => Error::Transport(format!("a rank has exited or failed: {error}")),
        other => other,
    }
}

impl Shared {
    fn watching(communicator: Communicator, time_limit: Duration) -> Result<Self> {
        let communicator = Arc::new(Mutex::new(Some(communicator)));
        let (probed, aborted) = (communicator.clone(), communicator.clone());
        // Whoever holds the lock is polling NCCL already, and lets go once there is a failure.
        let probe = move || match probed.try_lock().as_deref() {
            Ok(Some(communicator)) => communicator.is_ready().map(drop).map_err(blame_a_rank),
            _ => Ok(()),
        };
        let watchdog = Watchdog::start(time_limit, probe, move || *lock(&aborted) = None)?;
        Ok(Self { communicator, watchdog, fell_back: OnceLock::new() })
    }

    /// Any error fails the transport for good, and aborts the communicator.
    fn with_communicator<T>(&self, work: impl FnOnce(&mut Communicator) -> Result<T>) -> Result<T> {
        self.watchdog.check()?;
        let mut communicator = lock(&self.communicator);
        let closed = || Error::Transport("the transport is closed".into());
        communicator.as_mut().ok_or_else(closed).and_then(work).map_err(|error| {
            let error = self.watchdog.fail(blame_a_rank(error));
            *communicator = None;
            error
        })
    }

    fn fall_back(&self, cause: &Error) {
        self.fell_back
            .get_or_init(|| eprintln!("orthostep: exchange buffers stay unregistered: {cause}"));
    }
}

impl Registrar for Shared {
    fn register(&self, addresses: Range<u64>) -> Result<Receipt> {
        // A refusal is this rank's alone, and leaves the communicator usable.
        let registered = self.with_communicator(|it| Ok(it.register(&addresses)))?;
        let handle = registered.inspect_err(|cause| self.fall_back(cause));
        Ok(handle.map_or((Registration::None, 0), |handle| (Registration::Plain, handle)))
    }

    /// A failure stops the communicator, which then uses no buffer at all.
    fn deregister(&self, (registration, handle): Receipt) {
        if registration != Registration::None {
            self.with_communicator(|it| it.deregister(handle, &self.watchdog)).ok();
        }
    }
}

impl Transport for Nccl {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn all_to_all(&self, exchange: &Exchange) -> Result<()> {
        self.all_to_all_together(&[Exchange { ..*exchange }])
    }

    fn all_to_all_together(&self, exchanges: &[Exchange]) -> Result<()> {
        let Some(Exchange { device, .. }) = exchanges.first() else { return Ok(()) };
        let (stream, watchdog) = (device.stream().ok_or_else(needs_cuda)?, &self.shared.watchdog);
        self.shared.with_communicator(|communicator| {
            watchdog.watch(device, || {
                communicator.exchange(exchanges, stream)?;
                watchdog.wait_until("starting an exchange", || communicator.is_ready())
            })
        })
    }

    fn allocate(&self, device: &Device, bytes: usize) -> Result<Memory> {
        let Some((pool, _)) = &self.segments else { return device.allocate(bytes) };
        buffers::allocate(pool, device, bytes)
            .or_else(|cause| device.allocate(bytes).inspect(|_| self.shared.fall_back(&cause)))
    }

    fn register(&self) -> Result<()> {
        self.segments.iter().try_for_each(|(_, cursor)| cursor.catch_up())
    }

    fn registration(&self) -> Option<Registration> {
        match (&self.segments, self.shared.fell_back.get()) {
            (Some((_, cursor)), None) => cursor.registration(),
            _ => Some(Registration::None),
        }
    }

    fn check(&self) -> Result<()> {
        self.shared.watchdog.check()
    }

    fn abort(&self, reason: &str) {
        self.shared.watchdog.fail(Error::Transport(reason.into()));
    }
}

impl Drop for Nccl {
    /// Lets queued exchanges finish, since other ranks may need them.
    fn drop(&mut self) {
        let watchdog = &self.shared.watchdog;
        watchdog.wait_until("closing", || Ok(!watchdog.has_queued_work())).ok();
        self.segments = None;
        let communicator = lock(&self.shared.communicator).take();
        if let Some(communicator) = communicator.filter(|_| watchdog.check().is_ok()) {
            communicator.close();
        }
    }
}
