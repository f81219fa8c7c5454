//! This process as one rank of many.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::hub::Hub;
use super::link::{Link, OverLink};
use super::{Seat, TransportKind, device_of_rank};
use crate::lab::rank::Rank;
use crate::lab::{Ending, Problem};
use crate::transport::{Nccl, Transport};
use crate::{Device, Error, Layout, Result, Settings, digest, lock};

pub struct Process {
    link: Arc<Link>,
    kind: TransportKind,
    time_limit: Duration,
    pub world_size: usize,
    /// How many GPUs the ranks have between them.
    pub gpus: usize,
    /// Connecting takes seconds, so each group of ranks does it once.
    groups: Mutex<HashMap<Range<usize>, Arc<dyn Transport>>>,
    _hub: Option<Hub>,
}

impl Process {
    pub(super) fn join(
        device: &Device,
        time_limit: Duration,
        kind: TransportKind,
        seat: &Seat,
    ) -> Result<Self> {
        let interface = if seat.is_on_one_machine() { &seat.host } else { "0.0.0.0" };
        let hub = (seat.rank == 0 && !seat.hosted)
            .then(|| Hub::start(interface, seat.port, seat.world_size, time_limit))
            .transpose()?;
        let link = Link::connect(seat, time_limit)?;
        let mut process = Self {
            link,
            kind,
            time_limit,
            world_size: seat.world_size,
            gpus: 0,
            groups: Mutex::default(),
            _hub: hub,
        };

        let own_gpu = device.gpu().map(|gpu| gpu.uuid()).transpose()?;
        let gpus = process.gather(own_gpu.map_or(Vec::new(), Vec::from), seat.world_size)?;
        let distinct = gpus.iter().filter(|uuid| !uuid.is_empty()).collect::<HashSet<_>>().len();
        process.gpus = process.broadcast(distinct)?;
        if kind == TransportKind::Nccl && process.gpus < seat.world_size {
            share_gpu(seat);
        }
        Ok(process)
    }

    pub fn rank(&self) -> usize {
        self.link.rank
    }

    /// Ends the run on every rank.
    pub fn fail(&self, error: &Error) {
        self.link.fail(&match error {
            Error::Transport(reason) => reason.clone(),
            other => format!("rank {} failed: {other}", self.rank()),
        });
    }

    /// Rank 0's value, on every rank. The others wait here for as long as it is alive.
    pub fn broadcast<T: serde::Serialize + serde::de::DeserializeOwned>(
        &self,
        value: T,
    ) -> Result<T> {
        let bytes = self
            .link
            .broadcast(0..self.world_size, postcard::to_stdvec(&value).map_err(garbled)?)?;
        postcard::from_bytes(&bytes).map_err(garbled)
    }

    /// The first `count` ranks' bytes, on rank 0.
    fn gather(&self, bytes: Vec<u8>, count: usize) -> Result<Vec<Vec<u8>>> {
        match self.rank() {
            0 => [Ok(bytes)]
                .into_iter()
                .chain((1..count).map(|peer| self.link.receive(peer)))
                .collect(),
            _ => self.link.send(0, bytes).map(|()| Vec::new()),
        }
    }

    /// A layout with fewer ranks than there are processes takes the first ones.
    pub(super) fn run(
        &self,
        device: &Device,
        problem: &Problem,
        layout: &Layout,
        settings: &Settings,
    ) -> Result<Vec<Ending>> {
        let needed = layout.world_size();
        // All start together, however long rank 0 took over the last result.
        let own = [
            format!("layout {layout}"),
            format!(
                "{} steps, resumed: {}, saved: {}",
                problem.steps.len(),
                problem.resume.is_some(),
                problem.save.is_some()
            ),
            format!("{:?}", problem.options()),
            format!("{settings:?}"),
            format!(
                "a model with digest {}",
                &digest(&[format!("{:?}", problem.model).as_bytes()])[..16]
            ),
        ];
        let leaders = self.broadcast(own.clone())?;
        let agree = |facts: Range<usize>| match facts
            .into_iter()
            .find(|&fact| own[fact] != leaders[fact])
        {
            Some(fact) => Err(Error::Disagreement(format!(
                "rank 0 has {}, but rank {} has {}",
                leaders[fact],
                self.rank(),
                own[fact]
            ))),
            None => Ok(()),
        };
        agree(0..2)?;
        if needed > self.world_size {
            return Err(Error::Layout(format!(
                "{layout} needs {needed} ranks, but {} were started",
                self.world_size
            )));
        }
        if self.rank() >= needed {
            return Ok(Vec::new());
        }
        let device = device_of_rank(device, self.rank())?;
        let connect = |members| self.connect(&device, members);
        let ending = Rank::new(problem, layout, settings, self.rank(), device.clone(), &connect)
            // The optimizer says more exactly how ranks differ, but it sees only its own stage.
            .and_then(|rank| agree(2..own.len()).and_then(|()| rank.run()));
        let ending = ending.map_err(|error| self.explain(error))?;
        let endings = self.gather(postcard::to_stdvec(&ending).map_err(garbled)?, needed)?;
        endings.iter().map(|bytes| postcard::from_bytes(bytes).map_err(garbled)).collect()
    }

    /// NCCL knows only that some rank was lost. The hub knows which, but may say so a moment later.
    fn explain(&self, error: Error) -> Error {
        if !matches!(error, Error::Transport(_)) {
            return error;
        }
        if self.link.check().is_ok() {
            std::thread::sleep(Duration::from_millis(200));
        }
        self.link.check().err().unwrap_or(error)
    }

    fn connect(&self, device: &Device, members: Range<usize>) -> Result<Arc<dyn Transport>> {
        let mut groups = lock(&self.groups);
        if let Some(transport) = groups.get(&members) {
            return Ok(transport.clone());
        }
        let transport: Arc<dyn Transport> = if self.kind == TransportKind::Nccl {
            let broadcast = |id: &mut [u8]| {
                let first = self.link.broadcast(members.clone(), id.to_vec())?;
                id.iter_mut().zip(first).for_each(|(own, first)| *own = first);
                Ok(())
            };
            Arc::new(Nccl::connect(
                device,
                self.rank() - members.start,
                members.len(),
                self.time_limit,
                broadcast,
            )?)
        } else {
            Arc::new(OverLink { link: self.link.clone(), members: members.clone() })
        };
        self.link.abort_on_failure(&transport)?;
        Ok(groups.entry(members).or_insert(transport).clone())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // In one order on all ranks, in case closing a communicator waits for its other members.
        let mut groups: Vec<_> = lock(&self.groups).drain().collect();
        groups.sort_by_key(|(members, _)| (members.len(), members.start));
        drop(groups);
        self.link.close();
    }
}

fn garbled(error: postcard::Error) -> Error {
    Error::Transport(format!("the ranks are not running the same command: {error}"))
}

/// NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own, and they
/// talk over sockets. That shows correctness and nothing of speed. NVIDIA does not support it.
fn share_gpu(seat: &Seat) {
    let host = format!("orthostep-{}", seat.rank);
    let interface = seat.is_on_one_machine().then_some(("NCCL_SOCKET_IFNAME", "lo"));
    for (name, value) in
        [("NCCL_HOSTID", host.as_str()), ("NCCL_IB_DISABLE", "1"), ("NCCL_NET", "Socket")]
            .into_iter()
            .chain(interface)
    {
        // SAFETY: NCCL has not started. The only other threads, the link's, the hub's and the
        // driver's, are past their start and do not read the environment.
        unsafe { std::env::set_var(name, value) };
    }
}
