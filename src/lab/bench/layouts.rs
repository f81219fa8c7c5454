//! A forecast for more GPUs than are at hand: the busiest rank's share timed alone, plus its traffic.

use serde::Serialize;

use super::fixture::BenchFixture;
use super::timing::time;
use crate::lab::model::forecast::Setup;
use crate::{Device, Error, Mode, Result};

#[derive(Serialize)]
pub struct Record {
    pub workload: String,
    pub layout: String,
    pub mode: Mode,
    pub ranks: usize,
    pub rank: usize,
    /// Measured. Local copies stand in for the exchanges.
    pub compute_ms: f64,
    pub spread_ms: [f64; 2],
    /// The larger of what it sends and what it receives.
    pub traffic_bytes: usize,
    pub link_gb_s: f64,
    pub traffic_ms: f64,
    /// Their sum, as if nothing overlapped.
    pub ms: f64,
    pub forecast: bool,
    /// Weights, gradients and the optimizer's own.
    pub peak_bytes: usize,
}

pub fn measure(device: &Device, workload: &str, setup: Setup, link_gb_s: f64) -> Result<Record> {
    let totals = setup.totals_on(device, None)?;
    let busiest = totals.iter().max_by(|a, b| a.flops.total_cmp(&b.flops));
    let busiest = busiest.ok_or_else(|| Error::Layout("there are no ranks".into()))?;
    let fixture = BenchFixture::new(device, setup.model, setup.layout, busiest.rank)?;
    let mut optimizer = fixture.optimizer(&setup.options[0], setup.settings)?;
    let timing = time(device, || fixture.step(&mut optimizer))?;
    let traffic_bytes = busiest.sent_bytes.max(busiest.received_bytes);
    let traffic_ms = traffic_bytes as f64 / link_gb_s / 1e6;
    Ok(Record {
        workload: workload.into(),
        layout: setup.layout.to_string(),
        mode: setup.settings.mode,
        ranks: totals.len(),
        rank: busiest.rank,
        compute_ms: timing.ms,
        spread_ms: timing.spread_ms,
        traffic_bytes,
        link_gb_s,
        traffic_ms,
        ms: timing.ms + traffic_ms,
        forecast: totals.len() > 1,
        peak_bytes: 2 * busiest.weight_bytes + optimizer.ledger().device_bytes(),
    })
}
