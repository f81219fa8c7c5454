//! What the host spends: on the first step, and on issuing each later one.

use std::time::Instant;

use serde::Serialize;

use super::fixture::BenchFixture;
use super::timing::Timing;
use crate::lab::model::{Entry, Model};
use crate::{Device, Options, Result, Settings};

const LAYER: [(&str, &[usize]); 10] = [
    ("wq", &[768, 768]),
    ("wk", &[192, 768]),
    ("wv", &[192, 768]),
    ("wo", &[768, 768]),
    ("w1", &[2048, 768]),
    ("w2", &[768, 2048]),
    ("w3", &[2048, 768]),
    ("gate", &[64, 768]),
    ("attention_norm", &[768]),
    ("ffn_norm", &[768]),
];
const LAYERS: usize = 100;
const STEPS: usize = 41;

#[derive(Serialize)]
pub struct Record {
    pub tensors: usize,
    /// Building the optimizer, and a step to its end, in a process that has loaded no kernel yet.
    pub first_step_ms: f64,
    /// A call of `step` on an idle GPU, with gradients at new addresses. The guard is off, so it never waits.
    pub issue: Timing,
}

pub fn measure(device: &Device) -> Result<Record> {
    let (options, settings) = (&Options::default(), &Settings::default());
    let layer = |layer| {
        LAYER.map(|(name, shape)| Entry::new(format!("layers.{layer}.{name}.weight"), shape))
    };
    let model = Model { tensors: (0..LAYERS).flat_map(layer).collect() };
    let mut fixture = BenchFixture::whole(device, &model)?;
    device.synchronize()?;
    let started = Instant::now();
    fixture.step(&mut fixture.optimizer(options, settings)?).and_then(|()| device.synchronize())?;
    let first_step_ms = 1e3 * started.elapsed().as_secs_f64();

    let mut optimizer =
        fixture.optimizer(options, &Settings { guard: false, ..settings.clone() })?;
    let step = |_| {
        fixture.gradients.rotate_left(LAYER.len());
        device.synchronize()?;
        let started = Instant::now();
        fixture.step(&mut optimizer).map(|()| 1e3 * started.elapsed().as_secs_f64())
    };
    let issue = Timing::of((0..STEPS).map(step).collect::<Result<_>>()?);
    Ok(Record { tensors: model.tensors.len(), first_step_ms, issue })
}
