//! One interface to a layout's ranks, whether they are threads here or processes elsewhere.

use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::process::RankProcess;
use super::threads::run_as_threads;
use super::worker::BeforeSave;
use crate::inspect::*;
use crate::lab::model::{Problem, RunResult};
use crate::{Device, Layout, Result, Settings};

pub struct RankRunner {
    pub device: Device,
    pub(super) time_limit: Duration,
    /// Set if this process is one rank of many. Every rank must then make the same calls.
    pub process: Option<RankProcess>,
}

impl RankRunner {
    /// Ranks are threads, as many as each layout needs.
    pub fn local(device: &Device, time_limit: Duration) -> Self {
        Self { device: device.clone(), time_limit, process: None }
    }

    /// On the CPU, runs each plan in a legal order picked by the seed, on poisoned scratch.
    pub fn shuffled(mut self, seed: u64) -> Self {
        self.device.order_seed = Some(seed);
        self
    }

    /// Delays one stream, to expose missing waits. A GPU pauses for `time` before each of the
    /// stream's operations, and a shuffled CPU runs them as late as is legal.
    pub fn lagging(mut self, queue: Queue, time: Duration) -> Self {
        self.device.lag = Some((queue, time));
        self
    }

    /// Returns rank 0's value in every process.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<T> {
        match &self.process {
            Some(process) => process.broadcast(value),
            None => Ok(value),
        }
    }

    /// Whether some of this many ranks have no GPU of their own.
    pub fn is_simulated(&self, ranks: usize) -> bool {
        ranks > 1 && self.process.as_ref().is_none_or(|process| process.gpus < process.world_size)
    }

    /// Whether results come to this process.
    pub fn is_leader(&self) -> bool {
        self.process.as_ref().is_none_or(|process| process.rank() == 0)
    }

    /// Every rank's result on the leader, and nothing on other processes.
    pub fn run(
        &self,
        problem: &Problem,
        layout: &Layout,
        settings: &Settings,
    ) -> Result<Vec<RunResult>> {
        self.run_with(problem, layout, settings, &|| Ok(()))
    }

    /// As [`Self::run`]. If the problem ends with a save, rank 0 calls `before_save` just ahead of it.
    pub(crate) fn run_with(
        &self,
        problem: &Problem,
        layout: &Layout,
        settings: &Settings,
        before_save: BeforeSave,
    ) -> Result<Vec<RunResult>> {
        let Self { device, time_limit, process } = self;
        match process {
            Some(process) => process.run(device, problem, layout, settings, before_save),
            None => run_as_threads(
                device,
                *time_limit,
                problem,
                layout,
                settings,
                &|_, _| {},
                before_save,
            ),
        }
    }

    /// Refuses a checkpoint that the optimizer would refuse, with the same message. The oracle's
    /// own reader looks at neither digests, routes nor types.
    pub fn check_resumable(problem: &Problem) -> Result<()> {
        if problem.resume.is_none() {
            return Ok(());
        }
        let [mut no_steps, _] = problem.split(0, Path::new(""));
        no_steps.save = None;
        let runner = Self::local(&Device::cpu(), Duration::MAX);
        runner.run(&no_steps, &"single".parse()?, &Settings::default()).map(drop)
    }

    /// As [`Self::run`], once `plant` has changed each rank's plan.
    #[cfg(test)]
    pub(crate) fn run_faulty(
        &self,
        problem: &Problem,
        layout: &Layout,
        settings: &Settings,
        plant: impl Fn(usize, &mut Plan) + Sync,
    ) -> Result<Vec<RunResult>> {
        let built = |rank, optimizer: &mut crate::Optimizer| plant(rank, optimizer.plan_mut());
        run_as_threads(&self.device, self.time_limit, problem, layout, settings, &built, &|| Ok(()))
    }
}
