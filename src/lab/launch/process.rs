//! This process as one rank of many.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::backend::TransportKind;
use super::client::{RendezvousClient, TcpTransport};
use super::rank_env::RankEnv;
use super::rendezvous::Rendezvous;
use super::spawn::{restart_to_share_gpus, was_restarted};
use super::wholes::Wholes;
use super::worker::{BeforeSave, RankWorker, device_of_rank};
use crate::inspect::{digest, lock};
use crate::lab::model::{Problem, RunResult};
use crate::transport::{Nccl, Transport};
use crate::{Device, Error, Layout, Result, Settings};

pub struct RankProcess {
    client: Arc<RendezvousClient>,
    kind: TransportKind,
    time_limit: Duration,
    pub world_size: usize,
    /// How many GPUs the ranks have between them.
    pub gpus: usize,
    /// The transport of each range of ranks. Connecting takes seconds, so it is done once.
    groups: Mutex<HashMap<Range<usize>, Arc<dyn Transport>>>,
    _rendezvous: Option<Rendezvous>,
}

impl RankProcess {
    pub(super) fn join(
        device: &Device,
        time_limit: Duration,
        kind: TransportKind,
        env: &RankEnv,
    ) -> Result<Self> {
        let interface = if env.is_on_one_machine() { &env.host } else { "0.0.0.0" };
        let start = || Rendezvous::start(interface, env.port, env.world_size, time_limit);
        let _rendezvous = (env.rank == 0 && !env.own_launcher).then(start).transpose()?;
        let client = RendezvousClient::connect(env, time_limit)?;
        let (world_size, groups) = (env.world_size, Mutex::default());
        let mut process =
            Self { client, kind, time_limit, world_size, gpus: 0, groups, _rendezvous };

        let own_gpu = device.gpu().map(|gpu| gpu.uuid()).transpose()?;
        let gpus = process.gather(own_gpu.map_or(Vec::new(), Vec::from), env.world_size)?;
        let distinct = gpus.iter().filter(|uuid| !uuid.is_empty()).unique().count();
        process.gpus = process.broadcast(distinct)?;
        // NCCL needs extra variables to share a GPU, which our own launcher has set already. Under
        // another launcher the ranks learn of it only now, so each leaves, restarts and joins again.
        let shared = kind == TransportKind::Nccl && process.gpus < world_size;
        if shared && !env.own_launcher && !was_restarted() {
            drop(process);
            return Err(restart_to_share_gpus(env));
        }
        Ok(process)
    }

    pub fn rank(&self) -> usize {
        self.client.rank
    }

    /// Ends the run on every rank.
    pub fn fail(&self, error: &Error) {
        self.client.fail(&match error {
            Error::Transport(reason) => reason.clone(),
            other => format!("rank {} failed: {other}", self.rank()),
        });
    }

    /// Fails if the run has failed on any rank.
    pub fn check(&self) -> Result<()> {
        self.client.check()
    }

    /// Returns rank 0's value on every rank. The others wait for as long as rank 0 is alive.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<T> {
        let own = postcard::to_stdvec(&value).map_err(undecodable)?;
        postcard::from_bytes(&self.client.broadcast(0..self.world_size, own)?).map_err(undecodable)
    }

    /// The first `count` ranks' bytes, on rank 0.
    fn gather(&self, bytes: Vec<u8>, count: usize) -> Result<Vec<Vec<u8>>> {
        if self.rank() > 0 {
            return self.client.send(0, bytes).map(|()| Vec::new());
        }
        std::iter::once(Ok(bytes)).chain((1..count).map(|peer| self.client.receive(peer))).collect()
    }

    /// A layout with fewer ranks than there are processes takes the first ones.
    pub(super) fn run(
        &self,
        device: &Device,
        problem: &Problem,
        layout: &Layout,
        settings: &Settings,
        before_save: BeforeSave,
    ) -> Result<Vec<RunResult>> {
        let (rank, needed, started) = (self.rank(), layout.world_size(), self.world_size);
        let (resumed, saved) = (problem.resume.is_some(), problem.save.is_some());
        let steps = format!("{} steps, resumed: {resumed}, saved: {saved}", problem.steps.len());
        let outline = [format!("layout {layout}"), steps];
        let model = digest(&[format!("{:?}", problem.model).as_bytes()]);
        let model = format!("a model with digest {}", &model[..16]);
        let rounding = format!("{} tensor cores", device.emulated);
        let details =
            [format!("{:?}", problem.options()), format!("{settings:?}"), model, rounding];
        // This is also a barrier: all start together, however long rank 0 took over the last result.
        let (leader_outline, leader_details) =
            self.broadcast((outline.clone(), details.clone()))?;
        self.require_same(&outline, &leader_outline)?;
        if needed > started {
            let reason = format!("{layout} needs {needed} ranks, but {started} were started");
            return Err(Error::Layout(reason));
        }
        if rank >= needed {
            return Ok(Vec::new());
        }
        let device = device_of_rank(device, rank)?;
        let connect = |members| self.connect(&device, members);
        let wholes = Wholes::new(problem, 1);
        // Building the optimizer names a difference more exactly, but only within one stage.
        let result = RankWorker::new(&wholes, layout, settings, rank, device.clone(), &connect)
            .and_then(|worker| {
                self.require_same(&details, &leader_details).and_then(|()| worker.run(before_save))
            })
            .map_err(|error| self.explain(error))?;
        let results = self.gather(postcard::to_stdvec(&result).map_err(undecodable)?, needed)?;
        results.iter().map(|bytes| postcard::from_bytes(bytes).map_err(undecodable)).collect()
    }

    fn require_same(&self, own: &[String], leader: &[String]) -> Result<()> {
        let Some((own, leader)) = own.iter().zip(leader).find(|(a, b)| a != b) else {
            return Ok(());
        };
        Err(Error::Disagreement(format!("rank 0 has {leader}, but rank {} has {own}", self.rank())))
    }

    /// NCCL knows only that some rank was lost. This waits a moment for the rendezvous to name it.
    pub(super) fn explain(&self, error: Error) -> Error {
        if !matches!(error, Error::Transport(_)) {
            return error;
        }
        if self.client.check().is_ok() {
            std::thread::sleep(Duration::from_millis(200));
        }
        self.client.check().err().unwrap_or(error)
    }

    pub(super) fn connect(
        &self,
        device: &Device,
        members: Range<usize>,
    ) -> Result<Arc<dyn Transport>> {
        let mut groups = lock(&self.groups);
        if let Some(transport) = groups.get(&members) {
            return Ok(transport.clone());
        }
        let transport: Arc<dyn Transport> = if self.kind == TransportKind::Nccl {
            let broadcast = |id: &mut [u8]| {
                let first = self.client.broadcast(members.clone(), id.to_vec())?;
                id.iter_mut().zip(first).for_each(|(own, first)| *own = first);
                Ok(())
            };
            let (rank, size) = (self.rank() - members.start, members.len());
            Arc::new(Nccl::connect(device, rank, size, self.time_limit, broadcast)?)
        } else {
            Arc::new(TcpTransport { client: self.client.clone(), members: members.clone() })
        };
        self.client.abort_on_failure(&transport)?;
        Ok(groups.entry(members).or_insert(transport).clone())
    }
}

impl Drop for RankProcess {
    fn drop(&mut self) {
        // Closing a communicator may wait for its other members, so all ranks use one order.
        let groups = std::mem::take(&mut *lock(&self.groups)).into_iter();
        groups.sorted_by_key(|(members, _)| (members.len(), members.start)).for_each(drop);
        self.client.close();
    }
}

fn undecodable(error: postcard::Error) -> Error {
    Error::Transport(format!("the ranks are not running the same command: {error}"))
}
