//! What offload costs in host memory, as Linux counts it. The test is from Motif's optimizer.

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::inspect::resident_bytes;
use crate::lab::launch::on_each_rank;
use crate::lab::model::Array;
use crate::transport::Local;
use crate::{
    DType, Device, Error, Group, Offload, Optimizer, Options, Parameter, Placement, Result,
    Settings, Sharding,
};

pub const RANKS: usize = 8;
const TENSORS: usize = 8;
const MATRIX: [usize; 2] = [2048, 4096];
const VECTOR: [usize; 1] = [4096];
const STEPS: usize = 3;

/// The tensors of the test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum TensorSet {
    /// 8 f32 matrices of 2048 by 4096.
    Matrices,
    /// Those, and 8 vectors of 4096 for AdamW.
    #[value(name = "matrices+vectors")]
    #[strum(to_string = "matrices+vectors")]
    WithVectors,
}

/// The host memory of one process's run.
#[derive(Serialize, Deserialize)]
pub struct MemoryProfile {
    /// Summed over the ranks.
    pub pinned_bytes: usize,
    /// Each phase's name, and the resident set size after it.
    pub resident_bytes: Vec<(String, usize)>,
}

impl MemoryProfile {
    /// Runs [`phases`] in a new process, since one that has freed memory may still hold it.
    pub fn in_new_process(set: TensorSet, offload: Offload) -> Result<Self> {
        let failed = |reason: &dyn ToString| {
            Error::driver("the host-cost test's process", reason.to_string())
        };
        let arguments = ["bench", "host", &set.to_string(), "--json", "--alone", offload.name()];
        let run =
            || Command::new(std::env::current_exe()?).args(arguments).stdin(Stdio::null()).output();
        let finished = run().map_err(|error| failed(&error))?;
        serde_json::from_slice(&finished.stdout)
            .map_err(|_| failed(&String::from_utf8_lossy(&finished.stderr)))
    }

    /// The memory that this offloaded run adds to a resident one, as a multiple of what it pins.
    pub fn overhead_ratio(&self, resident: &Self) -> f64 {
        (self.growth_bytes() - resident.growth_bytes()) / self.pinned_bytes as f64
    }

    fn growth_bytes(&self) -> f64 {
        let bytes = |phase: Option<&(String, usize)>| phase.map_or(0.0, |&(_, bytes)| bytes as f64);
        bytes(self.resident_bytes.last()) - bytes(self.resident_bytes.first())
    }
}

/// Ranks are threads, so this process's resident memory is their sum. It should have done nothing else.
pub fn phases(device: &Device, set: TensorSet, offload: Offload) -> Result<MemoryProfile> {
    let mut shapes: Vec<&[usize]> = vec![&MATRIX; TENSORS];
    shapes.extend([&VECTOR[..]; TENSORS].into_iter().filter(|_| set == TensorSet::WithVectors));
    let sharding = Sharding::new(&[RANKS], &[Placement::Shard(0)])?;
    let noise = |shape: &&[usize]| {
        Ok(Array::noise(DType::F32, &sharding.block(shape, 0)?.shape(), 0, 0.02))
    };
    let blocks = shapes.iter().map(noise).collect::<Result<Vec<_>>>()?;
    let devices = (0..RANKS).map(|_| device.fork(false)).collect::<Result<Vec<_>>>()?;
    let upload = |device| blocks.iter().map(|it| it.upload(device)).collect::<Result<Vec<_>>>();

    let mut noted = Vec::new();
    let mut note = |phase: &str| {
        devices.iter().try_for_each(Device::synchronize)?;
        resident_bytes().map(|bytes| noted.push((phase.into(), bytes)))
    };
    note("start")?;
    let weights = devices.iter().map(upload).collect::<Result<Vec<_>>>()?;
    note("weights")?;
    let settings =
        Settings { offload, chunk_size: Some(2), warmup_step: Some(1), ..Settings::default() };
    let build = |rank: usize, transport: Local| {
        let parameter = |(index, weight)| {
            Parameter::new(format!("layers.{index}.w"), weight)
                .sharded(shapes[index], sharding.clone())
        };
        let parameters = weights[rank].iter().enumerate().map(parameter).collect();
        let group = Group::new(Options::default(), parameters);
        let builder = Optimizer::builder(&devices[rank]).settings(settings.clone());
        builder.transport(Arc::new(transport)).group(group).build()
    };
    let mut optimizers = on_each_rank(Local::group(RANKS, Duration::from_secs(120)), build)?;
    note("optimizer")?;
    let gradients = devices.iter().map(upload).collect::<Result<Vec<_>>>()?;
    note("gradients")?;
    for step in 1..=STEPS {
        on_each_rank(&mut optimizers, |rank, optimizer| {
            optimizer.step(&gradients[rank].iter().map(Some).collect::<Vec<_>>())
        })?;
        note(&format!("step {step}"))?;
    }
    let pinned_bytes = optimizers.iter().map(|optimizer| optimizer.ledger().pinned_bytes).sum();
    Ok(MemoryProfile { pinned_bytes, resident_bytes: noted })
}

/// A pinned allocation against an ordinary one, each written once.
#[derive(Serialize)]
pub struct Pinning {
    pub bytes: usize,
    pub pinned_resident_bytes: usize,
    pub ordinary_resident_bytes: usize,
    pub pinned_ms: f64,
    pub ordinary_ms: f64,
}

pub fn pinning(device: &Device) -> Result<Vec<Pinning>> {
    // All are held to the end, so that none reuses the pages of another.
    let mut held = vec![device.allocate_pinned(1)?];
    let mut cost = |device: &Device, bytes| {
        let (before, started) = (resident_bytes()?, Instant::now());
        let allocate =
            if device.gpu().is_some() { Device::allocate_pinned } else { Device::allocate };
        let memory = allocate(device, bytes)?;
        device.fill(&memory, 1)?;
        held.push(memory);
        let ms = 1e3 * started.elapsed().as_secs_f64();
        resident_bytes().map(|after| (after.saturating_sub(before), ms))
    };
    let of_size = |mib: usize| {
        let bytes = mib << 20;
        let (pinned_resident_bytes, pinned_ms) = cost(device, bytes)?;
        let (ordinary_resident_bytes, ordinary_ms) = cost(&Device::cpu(), bytes)?;
        Ok(Pinning {
            bytes,
            pinned_resident_bytes,
            ordinary_resident_bytes,
            pinned_ms,
            ordinary_ms,
        })
    };
    [8, 16, 32, 64, 128].into_iter().map(of_size).collect()
}
