//! Runs a problem on all the ranks of a layout: as threads here, or as one process of many.

mod frame;
mod hub;
mod launch;
mod link;
mod process;
mod seat;
mod threads;

use std::time::Duration;

pub use launch::launch;
pub use process::Process;
pub use seat::Seat;

use super::{Ending, Problem, Queue};
use crate::options::named;
use crate::{Device, Layout, Result, Settings};

named! {
    /// How the ranks of a command are connected.
    "transport", enum TransportKind {
        /// Threads of one process, on the CPU or sharing one GPU.
        Local = "local",
        /// A process a rank, each on a GPU, over NCCL.
        Nccl = "nccl",
        /// A process a rank, over plain sockets through one hub. Slow, but it needs no GPU.
        Tcp = "tcp",
    }
}

pub struct World {
    pub device: Device,
    time_limit: Duration,
    process: Option<Process>,
}

impl World {
    /// Ranks are threads, as many as each layout needs.
    pub fn local(device: &Device, time_limit: Duration) -> Self {
        Self { device: device.clone(), time_limit, process: None }
    }

    /// This process is one rank. Every other must make the same calls.
    pub fn join(
        device: &Device,
        time_limit: Duration,
        kind: TransportKind,
        seat: &Seat,
    ) -> Result<Self> {
        Ok(Self {
            process: Some(Process::join(device, time_limit, kind, seat)?),
            ..Self::local(device, time_limit)
        })
    }

    /// On the CPU, runs each plan in a legal order picked by the seed, on poisoned scratch.
    pub fn shuffled(mut self, seed: u64) -> Self {
        self.device.order_seed = Some(seed);
        self
    }

    /// Holds one of each plan's streams back, by this time before each operation on a GPU, and for
    /// as long as is legal in a shuffled order.
    pub fn lagging(mut self, queue: Queue, time: Duration) -> Self {
        self.device.lag = Some((queue, time));
        self
    }

    /// The leader's value.
    pub fn broadcast<T: serde::Serialize + serde::de::DeserializeOwned>(
        &self,
        value: T,
    ) -> Result<T> {
        match &self.process {
            Some(process) => process.broadcast(value),
            None => Ok(value),
        }
    }

    pub fn process(&self) -> Option<&Process> {
        self.process.as_ref()
    }

    /// Whether results come to this process.
    pub fn leads(&self) -> bool {
        self.process.as_ref().is_none_or(|process| process.rank() == 0)
    }

    /// Every rank's result if this process leads, and else nothing.
    pub fn run(
        &self,
        problem: &Problem,
        layout: &Layout,
        settings: &Settings,
    ) -> Result<Vec<Ending>> {
        match &self.process {
            Some(process) => process.run(&self.device, problem, layout, settings),
            None => threads::run(self, problem, layout, settings, &|_, _| {}),
        }
    }

    /// As [`Self::run`], once `plant` has changed each rank's plan.
    #[cfg(test)]
    pub(crate) fn run_faulty(
        &self,
        problem: &Problem,
        layout: &Layout,
        settings: &Settings,
        plant: impl Fn(usize, &mut crate::plan::Plan) + Sync,
    ) -> Result<Vec<Ending>> {
        threads::run(self, problem, layout, settings, &|rank, optimizer| {
            plant(rank, optimizer.plan_mut())
        })
    }
}

/// A rank's own stream, and its own order of execution if that is shuffled.
fn device_of_rank(device: &Device, rank: usize) -> Result<Device> {
    let mut own = device.fork(false)?;
    own.order_seed = device.order_seed.map(|seed| seed.wrapping_add(rank as u64));
    Ok(own)
}
