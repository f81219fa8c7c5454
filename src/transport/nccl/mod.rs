//! Ranks that are processes, connected by NCCL.

mod buffers;
mod sys;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use sys::{Api, Communicator, UniqueId};

use super::segments::{Cursor, Pool, Receipt, Registrar};
use super::{Exchange, Registration, Transport};
use crate::device::driver::Event;
use crate::product::EXCHANGE_MULTIPROCESSORS;
use crate::util::lock;
use crate::{Device, Error, Memory, Result};

const WATCH_PERIOD: Duration = Duration::from_millis(10);
/// A send is done on its stream once NCCL's proxy thread has it. Finalizing does not wait for that thread,
/// and an abort drops what it has not yet sent. So a rank stays for this long after its last exchange.
const LINGER: Duration = Duration::from_millis(500);

/// The transport between processes, each with one GPU.
///
/// Exchanges are queued on a stream. A thread watches them, and aborts the communicator when a peer
/// fails or one of them outlasts the time limit, so that nothing waits on that stream for ever.
pub struct Nccl {
    shared: Arc<Shared>,
    /// Not shared with other transports: a window needs the same segments on all of its ranks.
    pool: Pool,
    /// `None` once it is closed.
    cursor: Option<Cursor>,
    watchdog: Option<JoinHandle<()>>,
    rank: usize,
    world_size: usize,
}

struct Shared {
    /// `None` once it is aborted or closed.
    connection: Mutex<Option<Connection>>,
    failure: OnceLock<Error>,
    time_limit: Duration,
}

struct Connection {
    communicator: Communicator,
    /// The ends of the exchanges that have not finished.
    pending: VecDeque<Event>,
    last_progress: Instant,
}

impl Nccl {
    /// Connects the ranks. Only they take part. `broadcast` must replace every rank's bytes with
    /// those of rank 0.
    pub fn connect(
        device: &Device,
        rank: usize,
        world_size: usize,
        time_limit: Duration,
        broadcast: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let gpu = device
            .gpu()
            .ok_or_else(|| Error::option("transport", "NCCL needs the cuda backend"))?;
        crate::error::require("rank", rank, rank < world_size, &format!("below {world_size}"))?;
        let api = Api::get()?;
        let mut id = if rank == 0 { api.unique_id(gpu)? } else { UniqueId([0; 128]) };
        broadcast(&mut id.0)?;

        let shared =
            Arc::new(Shared { connection: Mutex::new(None), failure: OnceLock::new(), time_limit });
        let communicator =
            Communicator::start(gpu, id, rank, world_size, EXCHANGE_MULTIPROCESSORS)?;
        shared.wait_until("connecting", || communicator.is_ready())?;
        let connection =
            Connection { communicator, pending: VecDeque::new(), last_progress: Instant::now() };
        *lock(&shared.connection) = Some(connection);

        let watched = shared.clone();
        let watchdog = thread::Builder::new().name("orthostep-nccl".into()).spawn(move || {
            while watched.with_connection(|connection| watched.watch(connection)).is_ok() {
                thread::park_timeout(WATCH_PERIOD);
            }
        });
        let watchdog = watchdog.map_err(|error| Error::driver("starting a thread", error))?;
        let pool = Pool::default();
        let cursor = Some(pool.join(shared.clone()));
        Ok(Self { shared, pool, cursor, watchdog: Some(watchdog), rank, world_size })
    }

    /// The version and the path of the library that would be used.
    pub fn library() -> Result<(&'static str, &'static std::path::Path)> {
        Api::get().map(|api| (api.version.as_str(), api.path.as_path()))
    }

    /// [`Transport::register`], done as the benchmark's baseline does it.
    pub(crate) fn register_by_snapshot(&self) -> Result<()> {
        self.cursor.iter().try_for_each(Cursor::catch_up_by_snapshot)
    }
}

impl Shared {
    fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Any error fails the transport for good. It is recorded before the abort frees the stream, so
    /// whoever was waiting there sees it.
    fn with_connection<T>(&self, work: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        let mut connection = lock(&self.connection);
        let closed = || Error::Transport("the transport is closed".into());
        let result = self.check().and_then(|()| work(connection.as_mut().ok_or_else(closed)?));
        result.map_err(|error| {
            let error = match error {
                Error::Driver { .. } => {
                    Error::Transport(format!("a rank has exited or failed: {error}"))
                }
                other => other,
            };
            let error = self.failure.get_or_init(|| error).clone();
            *connection = None;
            error
        })
    }

    fn stalled(&self, doing: &str) -> Error {
        let limit = self.time_limit;
        Error::Transport(format!("a rank has stalled or exited: {doing} took over {limit:?}"))
    }

    fn wait_until(&self, doing: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
        let started = Instant::now();
        while !done()? {
            self.check()?;
            match started.elapsed() {
                waited if waited > self.time_limit => return Err(self.stalled(doing)),
                waited if waited > WATCH_PERIOD => thread::sleep(WATCH_PERIOD / 10),
                _ => thread::yield_now(),
            }
        }
        Ok(())
    }

    fn watch(&self, connection: &mut Connection) -> Result<()> {
        connection.communicator.is_ready()?;
        while connection.pending.front().map_or(Ok(false), Event::is_done)? {
            connection.pending.pop_front();
            connection.last_progress = Instant::now();
        }
        if !connection.pending.is_empty() && connection.last_progress.elapsed() > self.time_limit {
            return Err(self.stalled("an exchange"));
        }
        Ok(())
    }
}

impl Registrar for Shared {
    fn register(&self, addresses: Range<u64>) -> Result<Receipt> {
        // A failure of plain registration is this rank's alone, and leaves the transport usable.
        self.with_connection(|Connection { communicator, .. }| {
            let wait = || self.wait_until("registering a buffer", || communicator.is_ready());
            let window = communicator.register_window(&addresses, wait)?;
            Ok(window.map_or_else(|| communicator.register_plain(&addresses), Ok))
        })?
    }

    /// A failure aborts the communicator, which then holds no registration at all.
    fn deregister(&self, receipt: Receipt) {
        self.with_connection(|connection| connection.communicator.deregister(receipt)).ok();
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
        let Some(first) = exchanges.first() else { return Ok(()) };
        let stream = first.device.stream();
        let stream =
            stream.ok_or_else(|| Error::option("transport", "NCCL needs the cuda backend"))?;
        self.shared.with_connection(|connection| {
            connection.communicator.exchange(exchanges, stream)?;
            self.shared
                .wait_until("starting an exchange", || connection.communicator.is_ready())?;
            if connection.pending.is_empty() {
                connection.last_progress = Instant::now();
            }
            connection.pending.push_back(stream.record_event()?);
            Ok(())
        })
    }

    fn allocate(&self, device: &Device, bytes: usize) -> Result<Memory> {
        buffers::allocate(&self.pool, device, bytes)
    }

    fn register(&self) -> Result<()> {
        self.cursor.iter().try_for_each(Cursor::catch_up)
    }

    fn registration(&self) -> Option<Registration> {
        self.cursor.as_ref()?.registration()
    }

    fn check(&self) -> Result<()> {
        self.shared.check()
    }

    fn abort(&self, reason: &str) {
        self.shared.failure.get_or_init(|| Error::Transport(reason.into()));
    }
}

impl Drop for Nccl {
    /// Lets queued exchanges finish, since other ranks may need them, and then aborts. `ncclCommDestroy`
    /// would wait for the host's other ranks to close too, and a garbage collector never promises that.
    fn drop(&mut self) {
        let shared = &self.shared;
        let drain = |connection: &mut Connection| {
            shared.wait_until("closing", || {
                shared.watch(connection).map(|()| connection.pending.is_empty())
            })
        };
        shared.with_connection(drain).ok();
        self.cursor = None;
        // Locked until the communicator is gone, so that the watchdog does not call that a failure.
        let mut connection = lock(&shared.connection);
        let close = |mut connection: Connection| {
            shared.check()?;
            thread::sleep(LINGER.saturating_sub(connection.last_progress.elapsed()));
            connection.communicator.finalize()?;
            shared.wait_until("closing", || connection.communicator.is_ready())
        };
        connection.take().map(close);
        drop(connection);
        self.abort("the transport is closed");
        if let Some(watchdog) = self.watchdog.take() {
            watchdog.thread().unpark();
            watchdog.join().ok();
        }
    }
}
