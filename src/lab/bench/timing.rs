//! Times work on a GPU, in the way that `bench/peers.py` times the peers.

use std::time::{Duration, Instant};

use serde::Serialize;

use crate::{Device, Error, Result};

/// The length of the warm-up, and of the timed runs. The card slows under load, so both matter.
pub const TIMING_SECONDS: f64 = 0.4;

#[derive(Clone, Copy, Serialize)]
pub struct Timing {
    /// The median.
    pub ms: f64,
    /// The 10th and 90th percentiles.
    pub spread_ms: [f64; 2],
    pub runs: usize,
}

impl Timing {
    /// Summarises one or more times.
    pub(crate) fn of(mut times: Vec<f64>) -> Self {
        times.sort_by(f64::total_cmp);
        let percentile = |percent: usize| (times[times.len() * percent / 100] * 1e4).round() / 1e4;
        Self { ms: percentile(50), spread_ms: [percentile(10), percentile(90)], runs: times.len() }
    }
}

/// Repeats `run` back to back, with an event between runs.
pub(crate) fn time(device: &Device, run: impl FnMut() -> Result<()>) -> Result<Timing> {
    time_for(device, TIMING_SECONDS, run)
}

pub(crate) fn time_for(
    device: &Device,
    seconds: f64,
    mut run: impl FnMut() -> Result<()>,
) -> Result<Timing> {
    let stream =
        device.stream().ok_or_else(|| Error::option("backend", "this benchmark needs cuda"))?;
    run()?;
    stream.synchronize()?;
    let started = Instant::now();
    run()?;
    stream.synchronize()?;
    let runs = ((seconds / started.elapsed().as_secs_f64()) as usize).clamp(3, 2000);

    (0..runs).try_for_each(|_| run())?;
    let mut events = vec![stream.timestamp()?];
    for _ in 0..runs {
        run()?;
        events.push(stream.timestamp()?);
    }
    stream.synchronize()?;
    let times = events.windows(2).map(|pair| pair[1].milliseconds_since(&pair[0]).map(f64::from));
    times.collect::<Result<_>>().map(Timing::of)
}

/// Delays a GPU stream's later work. The host does not wait.
pub fn pause(device: &Device, time: Duration) -> Result<()> {
    device.stream().map_or(Ok(()), |stream| stream.pause(time))
}
