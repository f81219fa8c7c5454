//! A sharded step on real ranks, beside its computing alone and its exchanges alone.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::Serialize;

use super::fixture::BenchFixture;
use super::timing::Timing;
use crate::inspect::{ProcessGroup, lock};
use crate::lab::launch::RankRunner;
use crate::lab::model::{Entry, Model};
use crate::transport::{Exchange, Message, Transport};
use crate::{Device, Error, Layout, Memory, Optimizer, Options, Result, Settings};

const MATRICES_A_RANK: usize = 8;
/// An exchange can hide only behind another chunk's iteration, so even a small model gets several.
const CHUNKS: usize = 4;
/// The matrices' short side starts at one of these and doubles. The long side is four times that.
const FIRST_WIDTH_ON_CPU: usize = 16;
const FIRST_WIDTH_ON_GPU: usize = 256;
/// A GPU then holds about as much as with llama-1b over 8 ranks.
const LAST_WIDTH: usize = 2048;
/// Doubling can make a step eight times as long, so it stops at a step of this length.
const LONG_STEP_MS: f64 = 100.0;
const SIZING_MS: f64 = 12_000.0;
const TIMING_MS: f64 = 2_000.0;

#[derive(Serialize)]
pub struct Record {
    pub layout: String,
    pub matrices: usize,
    pub shape: [usize; 2],
    /// Rank 0's product kernels.
    pub kernels: Vec<String>,
    #[serde(flatten)]
    pub step: Timing,
    /// One rank exchanges nothing.
    pub exchange: Option<Overlap>,
}

#[derive(Serialize)]
pub struct Overlap {
    /// The step's exchanges, with no computing between them.
    #[serde(flatten)]
    pub alone: Timing,
    /// The step, with local copies in place of its exchanges.
    pub compute: Timing,
    /// The most that any rank sends in a step.
    pub sent_bytes: usize,
    pub gb_s: f64,
    /// The share of the exchanges' time that the step does not pay, if the times can tell.
    pub hidden: Option<f64>,
}

/// All ranks get the same figures: those of the slowest in each run.
pub fn measure(runner: &RankRunner, layout: &Layout) -> Result<Record> {
    let ranks = layout.world_size();
    // Ranks that share a device share its memory too.
    let sharing = if runner.is_simulated(ranks) { ranks } else { 1 };
    runner.on_every_rank(ranks, |device, transport| {
        let (world, started) =
            (ProcessGroup::new(device, Some(transport.clone()))?, Instant::now());
        let mut width =
            if device.gpu().is_some() { FIRST_WIDTH_ON_GPU } else { FIRST_WIDTH_ON_CPU };
        loop {
            let mut workload = Workload::new(device, layout, width, transport.clone())?;
            let step_ms = timed(&world, || workload.step())?;
            // Every rank must make the same choice, so each goes by the slowest.
            let slowest = largest(&world, &[step_ms, elapsed_ms(started)])?;
            let has_room = sharing * (2 * width).pow(2) <= LAST_WIDTH.pow(2);
            if !has_room || slowest[0] > LONG_STEP_MS || slowest[1] > SIZING_MS {
                let runs = ((TIMING_MS / (2.0 * slowest[0])) as usize).clamp(5, 100);
                return workload.measure(&world, layout, runs);
            }
            width *= 2;
        }
    })
}

/// One rank's share of a model of equal matrices.
struct Workload {
    shape: [usize; 2],
    settings: Settings,
    fixture: BenchFixture,
    optimizer: Optimizer,
    transport: Arc<Recorder>,
}

impl Workload {
    /// Takes a first step, which loads the kernels and connects the peers.
    fn new(
        device: &Device,
        layout: &Layout,
        width: usize,
        inner: Arc<dyn Transport>,
    ) -> Result<Self> {
        let (shape, matrices) = ([4 * width, width], MATRICES_A_RANK * layout.world_size());
        let entry = |layer| Entry::new(format!("layers.{layer}.w1.weight"), &shape);
        let model = Model { tensors: (0..matrices).map(entry).collect() };
        let settings = Settings { chunk_size: Some(matrices / CHUNKS), ..Settings::default() };
        let fixture = BenchFixture::new(device, &model, layout, inner.rank())?;
        let transport = Arc::new(Recorder { inner, recorded: Mutex::default() });
        let transports = [transport.clone() as _, transport.clone() as _];
        let optimizer = fixture.optimizer_over(transports, &Options::default(), &settings)?;
        let mut workload = Self { shape, settings, fixture, optimizer, transport };
        workload.step().map(|()| workload)
    }

    fn step(&mut self) -> Result<()> {
        lock(&self.transport.recorded).clear();
        self.fixture.step(&mut self.optimizer).and_then(|()| self.optimizer.synchronize())
    }

    fn measure(mut self, world: &ProcessGroup, layout: &Layout, runs: usize) -> Result<Record> {
        let mut alone = self.fixture.optimizer(&Options::default(), &self.settings)?;
        self.fixture.step(&mut alone).and_then(|()| alone.synchronize())?;
        // The three take turns, so that a card that slows under load slows them all alike.
        let (mut step, mut compute, mut exchanges) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..runs {
            step.push(timed(world, || self.step())?);
            if world.size() > 1 {
                let computing = || self.fixture.step(&mut alone).and_then(|()| alone.synchronize());
                compute.push(timed(world, computing)?);
                exchanges.push(timed(world, || self.transport.replay(&self.fixture.device))?);
            }
        }
        let timing = |own: &[f64]| largest(world, own).map(Timing::of);
        let step = timing(&step)?;
        let overlap = || {
            let (compute, alone) = (timing(&compute)?, timing(&exchanges)?);
            let sent = largest(world, &[self.transport.sent_bytes() as f64])?[0];
            let (gb_s, hidden) = (sent / alone.ms / 1e6, hidden_share(step, compute, alone));
            Ok(Overlap { alone, compute, sent_bytes: sent as usize, gb_s, hidden })
        };
        Ok(Record {
            layout: layout.to_string(),
            matrices: MATRICES_A_RANK * world.size(),
            shape: self.shape,
            kernels: self.optimizer.product_kernels(),
            step,
            exchange: (world.size() > 1).then(overlap).transpose()?,
        })
    }
}

/// `None` if the other two vary by more than the exchanges take, so that their difference is noise.
fn hidden_share(step: Timing, compute: Timing, exchanges: Timing) -> Option<f64> {
    let is_steady = |Timing { spread_ms: [low, high], .. }| high - low < exchanges.ms;
    let share = 1.0 - (step.ms - compute.ms) / exchanges.ms;
    (is_steady(step) && is_steady(compute)).then(|| share.clamp(0.0, 1.0))
}

/// The milliseconds that `work` takes on this rank, when all ranks start it together.
fn timed(world: &ProcessGroup, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    world.together(Ok(()))?;
    let started = Instant::now();
    work().map(|()| elapsed_ms(started))
}

fn elapsed_ms(started: Instant) -> f64 {
    1e3 * started.elapsed().as_secs_f64()
}

/// For each of these values, the largest that any rank has in its place.
fn largest(world: &ProcessGroup, own: &[f64]) -> Result<Vec<f64>> {
    let unreadable = |error| Error::driver("sharing the ranks' times", error);
    let texts = world.share(&serde_json::to_string(own).map_err(unreadable)?)?;
    texts.iter().try_fold(vec![0.0; own.len()], |largest, text| {
        let other: Vec<f64> = serde_json::from_str(text).map_err(unreadable)?;
        Ok(largest.into_iter().zip(other).map(|(a, b)| b.max(a)).collect())
    })
}

/// Passes exchanges on, and keeps them so that they can be made again.
struct Recorder {
    inner: Arc<dyn Transport>,
    recorded: Mutex<Vec<Recorded>>,
}

/// An exchange's memory, sends and receives.
type Recorded = (Memory, Vec<Message>, Vec<Message>);

impl Recorder {
    fn replay(&self, device: &Device) -> Result<()> {
        for (memory, sends, receives) in lock(&self.recorded).iter() {
            self.inner.all_to_all(&Exchange { device, memory, sends, receives })?;
        }
        device.synchronize().and_then(|()| self.inner.check())
    }

    fn sent_bytes(&self) -> usize {
        let recorded = lock(&self.recorded);
        recorded.iter().flat_map(|(_, sends, _)| sends).map(|send| send.bytes.len()).sum()
    }
}

impl Transport for Recorder {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn world_size(&self) -> usize {
        self.inner.world_size()
    }

    fn all_to_all(&self, exchange: &Exchange) -> Result<()> {
        let Exchange { memory, sends, receives, .. } = *exchange;
        lock(&self.recorded).push((memory.clone(), sends.to_vec(), receives.to_vec()));
        self.inner.all_to_all(exchange)
    }

    fn allocate(&self, device: &Device, bytes: usize) -> Result<Memory> {
        self.inner.allocate(device, bytes)
    }

    fn register(&self) -> Result<()> {
        self.inner.register()
    }

    fn check(&self) -> Result<()> {
        self.inner.check()
    }

    fn abort(&self, reason: &str) {
        self.inner.abort(reason);
    }
}

#[test]
fn the_hidden_share_is_what_the_step_does_not_pay_unless_noise_is_larger() {
    let timing = |ms, noise| Timing { ms, spread_ms: [ms, ms + noise], runs: 5 };
    let share =
        |step, noise| hidden_share(timing(step, noise), timing(10.0, 0.1), timing(4.0, 0.1));
    let shares = [9.9, 11.0, 14.0, 20.0].map(|step| share(step, 0.1));
    assert_eq!(shares, [1.0, 0.75, 0.0, 0.0].map(Some));
    assert_eq!(share(11.0, 4.5), None);
}
