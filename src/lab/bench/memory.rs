//! Each rank's memory under a layout: forecast, and optionally measured.

use serde_json::{Value, json};

use super::fixture::BenchFixture;
use crate::lab::model::forecast::{RankForecast, Setup};
use crate::lab::model::{Model, h100};
use crate::{Device, Error, Layout, Result};

/// The ranks of each layout that are measured.
const MEASURED_RANKS: usize = 8;

/// The layouts that a memory report shows by default.
pub fn default_layouts(model: &Model) -> Result<Vec<Layout>> {
    let experts = if model.has_stacks() { "_ep8" } else { "" };
    let sharded = ["fsdp8", "hsdp2x8", "fsdp32"].map(|name| format!("{name}{experts}").parse());
    std::iter::once("single".parse()).chain(sharded).collect()
}

/// One record a rank. With a GPU, the first ranks are also built on it, one at a time, and measured.
/// `too_large` is told of any that does not fit.
pub fn rank_memory(
    setup: Setup,
    gpu: Option<&Device>,
    too_large: impl Fn(usize, Error),
) -> Result<Vec<Value>> {
    let forecasts = match gpu {
        Some(device) => setup.totals_on(device, None)?,
        None => setup.totals_on_hopper(h100::MULTIPROCESSORS)?,
    };
    let record = |RankForecast { rank, weight_bytes, ledger, .. }| {
        let mut record = json!({"rank": rank, "weight_bytes": weight_bytes, "gradient_bytes": weight_bytes, "forecast": ledger});
        let Some(device) = gpu.filter(|_| rank < MEASURED_RANKS) else { return Ok(record) };
        let fixture = BenchFixture::new(device, setup.model, setup.layout, rank);
        match fixture.and_then(|fixture| fixture.memory(&setup.options[0], setup.settings)) {
            Ok((ledger, driver_bytes)) => {
                record["measured"] = json!(ledger);
                record["driver_bytes"] = json!(driver_bytes);
            }
            Err(error @ Error::OutOfMemory { .. }) => too_large(rank, error),
            Err(error) => return Err(error),
        }
        Ok(record)
    };
    forecasts.into_iter().map(record).collect()
}
