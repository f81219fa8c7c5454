//! When each operation of one step ran, on each rank and stream. Ranks are threads that share a device.

use std::time::Duration;

use serde::Serialize;

use super::fixture::BenchFixture;
use crate::inspect::{Queue, Trace, Traced, lock};
use crate::lab::launch::{local_transports, on_each_rank};
use crate::lab::model::forecast::Setup;
use crate::{Device, Offload, Result};

const WARM_UP_STEPS: usize = 2;
const TIME_LIMIT: Duration = Duration::from_secs(600);

#[derive(Serialize)]
pub struct Record {
    pub workload: String,
    pub layout: String,
    pub offload: Offload,
    pub rank: usize,
    pub ranks: usize,
    pub simulated: bool,
    pub spans: Vec<Span>,
}

#[derive(Serialize)]
pub struct Span {
    pub stream: Queue,
    pub name: &'static str,
    pub detail: Option<String>,
    pub start_ms: f64,
    pub end_ms: f64,
}

pub fn measure(device: &Device, workload: &str, setup: Setup) -> Result<Vec<Record>> {
    let Setup { model, layout, options, settings } = setup;
    let ranks = layout.world_size();
    let traces: Vec<Trace> = (0..ranks).map(|_| Trace::default()).collect();
    let mut all = on_each_rank(local_transports(layout, TIME_LIMIT), |rank, transports| {
        let mut own = device.fork(false)?;
        own.trace = Some(traces[rank].clone());
        let fixture = BenchFixture::new(&own, model, layout, rank)?;
        let mut optimizer = fixture.optimizer_over(transports, &options[0], settings)?;
        (0..WARM_UP_STEPS).try_for_each(|_| fixture.step(&mut optimizer))?;
        optimizer.synchronize()?;
        lock(&traces[rank]).clear();
        Ok((fixture, optimizer))
    })?;

    let origin = device.now()?;
    device.synchronize()?;
    on_each_rank(&mut all, |_, (fixture, optimizer)| {
        fixture.step(optimizer).and_then(|()| optimizer.synchronize())
    })?;
    let span = |Traced { queue, name, detail, start, end }| {
        let rounded = |ms: f64| (ms * 1e4).round() / 1e4;
        let start_ms = rounded(start.milliseconds_since(&origin)?);
        let end_ms = rounded(end.milliseconds_since(&origin)?);
        Ok(Span { stream: queue, name, detail, start_ms, end_ms })
    };
    let record = |(rank, trace): (usize, &Trace)| {
        let spans = lock(trace).drain(..).map(span).collect::<Result<_>>()?;
        let (workload, layout, offload) = (workload.into(), layout.to_string(), settings.offload);
        Ok(Record { workload, layout, offload, rank, ranks, simulated: ranks > 1, spans })
    };
    traces.iter().enumerate().map(record).collect()
}
