//! What offload costs in host memory, by the kernel's count. The test is that of Motif's optimizer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::device::host::resident_bytes;
use crate::lab::Array;
use crate::lab::rig::on_each_rank;
use crate::options::named;
use crate::transport::Local;
use crate::{
    DType, Device, Group, Offload, Optimizer, Options, Parameter, Placement, Result, Settings,
    Sharding, Tensor,
};

pub const RANKS: usize = 8;
const TENSORS: usize = 8;
const MATRIX: [usize; 2] = [2048, 4096];
const VECTOR: [usize; 1] = [4096];
const STEPS: usize = 3;

named! {
    /// The tensors of the test.
    "workload", enum Form {
        /// 8 f32 matrices of 2048 by 4096.
        Matrices = "matrices",
        /// Those, and 8 vectors of 4096 for AdamW.
        WithVectors = "matrices+vectors",
    }
}

/// One process's run.
#[derive(Serialize, Deserialize)]
pub struct Phases {
    /// Of all the ranks.
    pub pinned_bytes: usize,
    /// After each phase.
    pub resident_bytes: Vec<(String, usize)>,
}

impl Phases {
    pub fn growth_bytes(&self) -> f64 {
        let bytes = |phase: Option<&(String, usize)>| phase.map_or(0.0, |&(_, bytes)| bytes as f64);
        bytes(self.resident_bytes.last()) - bytes(self.resident_bytes.first())
    }
}

/// Ranks are threads, so this process's resident memory is their sum. It should have done nothing else.
pub fn phases(device: &Device, form: Form, offload: Offload) -> Result<Phases> {
    let mut shapes: Vec<&[usize]> = vec![&MATRIX; TENSORS];
    shapes.extend([&VECTOR[..]; TENSORS].into_iter().filter(|_| form == Form::WithVectors));
    let sharding = Sharding::new(&[RANKS], &[Placement::Shard(0)])?;
    let noise = |shape: &&[usize]| {
        Ok(Array::noise(DType::F32, &sharding.block(shape, 0)?.shape(), 0, 0.02))
    };
    let blocks = shapes.iter().map(noise).collect::<Result<Vec<_>>>()?;
    let devices = (0..RANKS).map(|_| device.fork(false)).collect::<Result<Vec<_>>>()?;
    let upload = |device: &Device| {
        blocks.iter().map(|block| block.upload(device)).collect::<Result<Vec<Tensor>>>()
    };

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
    let mut optimizers =
        on_each_rank(Local::group(RANKS, Duration::from_secs(120)), |rank, transport| {
            let parameter = |(index, weight)| {
                Parameter::new(format!("layers.{index}.w"), weight)
                    .sharded(shapes[index], sharding.clone())
            };
            let group = Group::new(
                Options::default(),
                weights[rank].iter().enumerate().map(parameter).collect(),
            );
            Optimizer::builder(&devices[rank])
                .settings(settings.clone())
                .transport(Arc::new(transport))
                .group(group)
                .build()
        })?;
    note("optimizer")?;
    let gradients = devices.iter().map(upload).collect::<Result<Vec<_>>>()?;
    note("gradients")?;
    for step in 1..=STEPS {
        on_each_rank(optimizers.iter_mut().collect(), |rank, optimizer| {
            optimizer.step(&gradients[rank].iter().map(Some).collect::<Vec<_>>())
        })?;
        note(&format!("step {step}"))?;
    }
    let pinned_bytes = optimizers.iter().map(|optimizer| optimizer.ledger().pinned_bytes).sum();
    Ok(Phases { pinned_bytes, resident_bytes: noted })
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
        let memory = if device.gpu().is_some() {
            device.allocate_pinned(bytes)
        } else {
            device.allocate(bytes)
        }?;
        device.fill(&memory, 1)?;
        held.push(memory);
        let ms = 1e3 * started.elapsed().as_secs_f64();
        resident_bytes().map(|after| (after.saturating_sub(before), ms))
    };
    let of_size = |mib: usize| {
        let bytes = mib << 20;
        let ((pinned_resident_bytes, pinned_ms), (ordinary_resident_bytes, ordinary_ms)) =
            (cost(device, bytes)?, cost(&Device::cpu(), bytes)?);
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
