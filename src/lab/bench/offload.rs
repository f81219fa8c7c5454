//! An offloaded step, beside the PCIe link alone, a resident step, and the three done in turn.

use serde::Serialize;

use super::fixture::BenchFixture;
use super::timing::{Timing, time};
use crate::lab::model::Model;
use crate::{DType, Device, Memory, Offload, Optimizer, Options, Result, Settings};

/// The size of the copies that time the link.
const COPY_BYTES: usize = 64 << 20;

#[derive(Serialize)]
pub struct Record {
    pub workload: String,
    pub weights: &'static str,
    pub offload: Offload,
    /// Each way.
    pub moved_bytes: usize,
    pub staging_bytes: usize,
    #[serde(flatten)]
    pub timing: Timing,
    /// The same bytes both ways at once, with nothing else running.
    pub link_ms: f64,
    pub resident_ms: f64,
    /// Reload everything, step, and offload everything.
    pub in_turn_ms: f64,
}

impl Record {
    /// The time over the longer of the copies and the arithmetic: 1 if they overlap perfectly.
    pub fn over_bound(&self) -> f64 {
        self.timing.ms / self.link_ms.max(self.resident_ms)
    }
}

/// `state` with f32 weights, and both modes with bf16 weights and f32 masters.
pub fn measure(
    device: &Device,
    workload: &str,
    model: &Model,
    options: &Options,
    settings: &Settings,
) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for (weights, dtype, modes) in [
        ("f32", DType::F32, &[Offload::State][..]),
        ("bf16+masters", DType::Bf16, &[Offload::State, Offload::All]),
    ] {
        let fixture = BenchFixture::whole(device, &model.with_type(dtype))?;
        let options = Options { master_weights: true, ..options.clone() };
        let build =
            |offload| fixture.optimizer(&options, &Settings { offload, ..settings.clone() });
        let mut resident = build(Offload::None)?;
        let resident_ms = time(device, || fixture.step(&mut resident))?.ms;
        for &offload in modes {
            let mut streamed = build(offload)?;
            let (timing, ledger) =
                (time(device, || fixture.step(&mut streamed))?, streamed.ledger());
            drop(streamed);
            let (moved_bytes, staging_bytes) = (ledger.pinned_bytes, ledger.staging_bytes);
            let pinned = device.allocate_pinned(moved_bytes)?;
            let (link_ms, in_turn_ms) =
                (link(device, &pinned)?.ms, in_turn(&fixture, &mut resident, &pinned)?.ms);
            let workload = workload.into();
            records.push(Record {
                workload,
                weights,
                offload,
                moved_bytes,
                staging_bytes,
                timing,
                link_ms,
                resident_ms,
                in_turn_ms,
            });
        }
    }
    Ok(records)
}

fn link(device: &Device, pinned: &Memory) -> Result<Timing> {
    let (back, buffers) = (device.fork(false)?, device.allocate(2 * COPY_BYTES)?);
    device.fill(pinned, 1).and(device.fill(&buffers, 1))?;
    let starts = (0..pinned.len()).step_by(COPY_BYTES);
    let pieces = starts.map(|start| start..pinned.len().min(start + COPY_BYTES));
    time(device, || {
        back.wait_for(device.record_event()?.as_ref())?;
        for (fetched, written) in pieces.clone().zip(pieces.clone().rev()) {
            device.copy(&buffers, 0, pinned, fetched)?;
            back.copy(pinned, written.start, &buffers, COPY_BYTES..COPY_BYTES + written.len())?;
        }
        device.wait_for(back.record_event()?.as_ref())
    })
}

/// Reloads, steps and offloads with no overlap. Each direction is one copy, the fastest way.
fn in_turn(fixture: &BenchFixture, resident: &mut Optimizer, pinned: &Memory) -> Result<Timing> {
    let (device, all) = (&fixture.device, 0..pinned.len());
    let reloaded = device.allocate(pinned.len())?;
    time(device, || {
        device.copy(&reloaded, 0, pinned, all.clone())?;
        fixture.step(resident)?;
        device.copy(pinned, 0, &reloaded, all.clone())
    })
}
