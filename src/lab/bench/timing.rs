//! Times work on a GPU, in the way that `bench/peers.py` times the peers.

use std::time::Instant;

use serde::Serialize;

use crate::{Device, Error, Result};

/// Of the warm-up, and again of the runs that count. The card slows under load, so both matter.
const SECONDS: f64 = 0.4;

#[derive(Clone, Copy, Serialize)]
pub struct Timing {
    /// The median.
    pub ms: f64,
    /// The 10th and 90th percentiles.
    pub spread_ms: [f64; 2],
    pub runs: usize,
}

/// Runs back to back, with an event between each two.
pub(super) fn time(device: &Device, mut run: impl FnMut() -> Result<()>) -> Result<Timing> {
    let stream =
        device.stream().ok_or_else(|| Error::option("backend", "this benchmark needs cuda"))?;
    run()?;
    stream.synchronize()?;
    let started = Instant::now();
    run()?;
    stream.synchronize()?;
    let runs = ((SECONDS / started.elapsed().as_secs_f64()) as usize).clamp(3, 2000);

    (0..runs).try_for_each(|_| run())?;
    let mut marks = vec![stream.timestamp()?];
    for _ in 0..runs {
        run()?;
        marks.push(stream.timestamp()?);
    }
    stream.synchronize()?;
    let mut times = marks
        .windows(2)
        .map(|pair| pair[1].milliseconds_since(&pair[0]))
        .collect::<Result<Vec<_>>>()?;
    times.sort_by(f32::total_cmp);
    let percentile = |percent: usize| (f64::from(times[runs * percent / 100]) * 1e4).round() / 1e4;
    Ok(Timing { ms: percentile(50), spread_ms: [percentile(10), percentile(90)], runs })
}
