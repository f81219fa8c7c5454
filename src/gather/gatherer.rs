//! Starts gathers, on a stream of their own.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::Pending;
use super::paths::Paths;
use super::storage::{Pool, Storage};
use crate::device::driver::Event;
use crate::error::require;
use crate::layout::Stripe;
use crate::transport::{Exchange, ProcessGroup, Transport};
use crate::{Device, Error, Ledger, Parameter, Result, Tensor};

const MAX_USERS: usize = 1 << 16;

/// How long a gathered weight keeps its storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lifetime {
    /// Until its last user releases it.
    UntilReleased,
    /// As long as the gatherer, at one address. It travels again only once its shard has changed.
    Persistent,
}

/// Puts whole weights together from the ranks' shards, under any sharding.
pub struct Gatherer {
    device: Device,
    stream: Device,
    world: ProcessGroup,
    pool: Arc<Pool>,
    shards: HashMap<Arc<str>, Shard>,
}

struct Shard {
    name: Arc<str>,
    weight: Tensor,
    shape: Vec<usize>,
    paths: Paths,
    persistent: Option<Arc<Storage>>,
    /// Of a persistent weight's last gather: the shard's count of changes, and the end.
    gathered: Option<(u64, Option<Arc<Event>>)>,
}

impl Shard {
    fn is_current(&self) -> bool {
        self.gathered.as_ref().is_some_and(|last| last.0 == self.weight.memory().changes())
    }
}

/// A weight that has to travel.
struct Transfer<'a> {
    shard: &'a Shard,
    whole: Arc<Storage>,
    /// The same storage, unless the blocks have to be spread.
    landing: Arc<Storage>,
}

impl Gatherer {
    /// For shards that are written by work on this device's stream.
    pub fn new(device: &Device, transport: Arc<dyn Transport>) -> Result<Self> {
        let (stream, world) = (device.fork(true)?, ProcessGroup::new(device, Some(transport))?);
        let (pool, shards) = (Pool::new(device), HashMap::new());
        Ok(Self { device: device.clone(), stream, world, pool, shards })
    }

    /// Adds a row-major shard. The ranks compare notes, so the host waits.
    pub fn register(&mut self, parameter: &Parameter, lifetime: Lifetime) -> Result<()> {
        let Parameter { name, weight, shape, .. } = parameter;
        let (rank, ranks) = (self.world.rank(), self.world.size());
        let checked = parameter.place(&self.device, rank, ranks).and_then(|(sharding, _)| {
            if self.shards.contains_key(name.as_str()) {
                return Err(Error::tensor(name, "it is registered already"));
            }
            if weight.strides().is_some() {
                let reason = format!("a shard must be row-major, not {weight:?}");
                return Err(Error::tensor(name, reason));
            }
            let paths = Paths::new(shape, &sharding, rank, weight.dtype().bytes())?;
            let storage = || self.pool.fresh(paths.buffer_bytes).map(Arc::new);
            let persistent = (lifetime == Lifetime::Persistent).then(storage).transpose()?;
            let (name, weight, shape) = (name.as_str().into(), weight.clone(), shape.clone());
            let shard = Shard { name, weight, shape, paths, persistent, gathered: None };
            Ok((shard, format!("{}, {lifetime:?}", parameter.describe(&sharding))))
        });
        let (shard, _) =
            self.world.agree_on(checked, |(_, fingerprint)| vec![fingerprint.clone()])?;
        self.shards.insert(shard.name.clone(), shard);
        Ok(())
    }

    /// Starts to gather a weight, as it is once the work queued on the device so far is done.
    /// Returns a handle for each user.
    pub fn gather(&mut self, name: &str, users: usize) -> Result<Vec<Pending>> {
        Ok(self.prefetch(&[(name, users)])?.into_iter().flatten().collect())
    }

    /// [`Self::gather`] for several weights, each with its number of users, in one group of exchanges.
    /// If it refuses its arguments or finds no memory, nothing has been sent.
    pub fn prefetch(&mut self, wanted: &[(&str, usize)]) -> Result<Vec<Vec<Pending>>> {
        self.world.check().and(self.world.check_open())?;
        let (mut transfers, mut storages, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for &(name, users) in wanted {
            require("users", users, (1..=MAX_USERS).contains(&users), "from 1 to 2^16")?;
            let shard =
                self.shards.get(name).ok_or_else(|| Error::tensor(name, "it is not registered"))?;
            if !seen.insert(name) {
                let reason = "it is asked for twice; give it more users instead";
                return Err(Error::tensor(name, reason));
            }
            match &shard.persistent {
                Some(storage) if shard.is_current() => storages.push(storage.clone()),
                _ => {
                    let transfer = self.transfer(shard)?;
                    storages.push(transfer.whole.clone());
                    transfers.push(transfer);
                }
            }
        }
        let end = self.issue(&transfers).inspect_err(|error| self.world.abort(error))?;
        drop(transfers);

        let handles = |(&(name, users), storage): (&(&str, usize), Arc<Storage>)| {
            let shard =
                self.shards.get_mut(name).ok_or_else(|| Error::Plan("a shard is gone".into()))?;
            if shard.persistent.is_some() && !shard.is_current() {
                shard.gathered = Some((shard.weight.memory().changes(), end.clone()));
            }
            let ready = shard.gathered.as_ref().map_or(&end, |(_, end)| end);
            let whole = Tensor::view(&storage.memory, shard.weight.dtype(), 0, &shard.shape, None)?;
            let handle = |_| Pending {
                name: shard.name.clone(),
                whole: whole.clone(),
                storage: storage.clone(),
                ready: ready.clone(),
            };
            Ok((0..users).map(handle).collect())
        };
        wanted.iter().zip(storages).map(handles).collect()
    }

    fn transfer<'a>(&self, shard: &'a Shard) -> Result<Transfer<'a>> {
        let take = || self.pool.take(shard.paths.buffer_bytes).map(Arc::new);
        let whole = match &shard.persistent {
            Some(storage) if Arc::strong_count(storage) > 1 => {
                let reason = "its shard has changed, but the last gather of it is not yet released";
                return Err(Error::tensor(&shard.name, reason));
            }
            Some(storage) => storage.clone(),
            None => take()?,
        };
        let landing = if shard.paths.stripes.is_empty() { whole.clone() } else { take()? };
        Ok(Transfer { shard, whole, landing })
    }

    /// Queues the copies and the exchanges, and returns their end.
    fn issue(&self, transfers: &[Transfer]) -> Result<Option<Arc<Event>>> {
        let (stream, mut exchanges) = (&self.stream, Vec::new());
        if transfers.is_empty() {
            return Ok(None);
        }
        let shards = transfers.iter().flat_map(|it| [it.shard.weight.memory(), &it.whole.memory]);
        self.device.borrow(shards, || stream.follow(&self.device))?;
        for Transfer { shard: Shard { weight, paths, .. }, whole, landing } in transfers {
            whole.wait_for_users(stream).and(landing.wait_for_users(stream))?;
            let (memory, first) = (&landing.memory, weight.byte_range().start);
            let own = first..first + paths.own.len();
            stream.copy(memory, paths.own.start, weight.memory(), own)?;
            landing.used_by(stream)?.inspect(|end| weight.memory().read_until(end));
            let (sends, receives) = (&paths.sends, &paths.receives);
            exchanges.push(Exchange { device: stream, memory, sends, receives });
        }
        self.world.transport().map_or(Ok(()), |it| it.all_to_all_together(&exchanges))?;

        let mut end = None;
        for Transfer { shard, whole, landing } in transfers {
            let size = shard.weight.dtype().bytes();
            for &Stripe { local, whole: start, rows, columns, stride } in &shard.paths.stripes {
                let source = (&landing.memory, local * size..(local + rows * columns) * size);
                stream.spread((&whole.memory, start * size, stride * size), source, rows)?;
            }
            end = landing.used_by(stream).and(whole.used_by(stream))?;
        }
        Ok(end)
    }

    /// Call this before the caller's own kernels write shards. They then wait for the gathers that
    /// still read them, and persistent weights travel again. A step or a load needs no such call.
    pub fn invalidate(&mut self) -> Result<()> {
        self.shards.values().try_for_each(|shard| shard.weight.memory().begin_change(&self.device))
    }

    /// Frees the storage that has been released.
    pub fn trim(&mut self) -> Result<()> {
        self.pool.trim()
    }

    /// The memory that it holds on this rank.
    pub fn ledger(&self) -> Ledger {
        let (gathered_bytes, spare_bytes) = self.pool.bytes();
        Ledger { gathered_bytes, spare_bytes, table_bytes: self.world.bytes(), ..Ledger::default() }
    }
}
