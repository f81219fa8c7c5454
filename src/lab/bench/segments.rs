//! The cost of the call that registers new buffers with NCCL, when there are none.

use std::collections::BTreeSet;
use std::hint::black_box;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::transport::{Nccl, Registration, Transport};
use crate::{Device, Result};

/// Each call is timed this many times, and the median is reported.
const ROUNDS: usize = 9;

#[derive(Serialize)]
pub struct Record {
    pub segments: usize,
    pub segment_bytes: usize,
    pub iterations: usize,
    pub cursor_ns: f64,
    /// The baseline, which lists the pool and looks each segment up.
    pub snapshot_ns: f64,
    pub registration: Registration,
}

/// One pool grows through the counts. The communicator has one rank.
pub fn measure(
    device: &Device,
    counts: &BTreeSet<usize>,
    segment_bytes: usize,
    iterations: usize,
) -> Result<Vec<Record>> {
    let nccl = Nccl::connect(device, 0, 1, Duration::from_secs(120), |_| Ok(()))?.registering();
    let (mut segments, mut records) = (Vec::new(), Vec::new());
    for &count in counts {
        while segments.len() < count {
            segments.push(nccl.allocate(device, segment_bytes)?);
        }
        nccl.register()?;
        records.push(Record {
            segments: count,
            segment_bytes,
            iterations,
            cursor_ns: nanoseconds(iterations, || black_box(&nccl).register())?,
            snapshot_ns: nanoseconds(iterations, || black_box(&nccl).register_by_snapshot())?,
            registration: nccl.registration().unwrap_or(Registration::None),
        });
    }
    Ok(records)
}

fn nanoseconds(iterations: usize, call: impl Fn() -> Result<()>) -> Result<f64> {
    let round = |_| {
        let started = Instant::now();
        (0..iterations).try_for_each(|_| call()).map(|()| started.elapsed())
    };
    let mut rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    rounds.sort();
    Ok(rounds[ROUNDS / 2].as_nanos() as f64 / iterations as f64)
}
