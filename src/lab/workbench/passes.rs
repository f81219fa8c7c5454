//! Checks `passes.cuh`. It runs only beside another batch's products, so it takes whole steps.

use std::time::Duration;

use super::watchdog::with_watchdog;
use crate::lab::{Model, Problem, RankRunner};
use crate::{DType, Device, Iteration, Layout, Options, Result, Settings};

/// Enough matrices of each shape to fill an H100.
const STACKS: [(&str, &[usize]); 3] = [
    ("experts.a", &[70, 256, 256]),
    ("experts.b", &[70, 256, 320]),
    ("experts.c", &[70, 320, 256]),
];

pub enum PassVerdict {
    Equal,
    /// Where it first does.
    Differs(String),
    /// This card or this `launch.json` takes no kernel that runs passes.
    NotRun,
}

/// Compares fused steps with unfused ones, with f32 weights and with master copies.
pub fn check_passes(
    device: &Device,
    iteration: &Iteration,
    settings: &Settings,
    seconds: u32,
) -> Result<PassVerdict> {
    let options = Options {
        lr: 0.1,
        master_weights: true,
        iteration: iteration.clone(),
        ..Options::default()
    };
    let (runner, layout) = (
        RankRunner::local(device, Duration::from_secs(seconds.into())),
        "single".parse::<Layout>()?,
    );
    let kernel_dir = settings.kernel_dir.clone();
    let usual = Settings { kernel_dir, inexact: settings.inexact, ..Settings::default() };
    let (mut found, mut ran) = (None, false);
    with_watchdog(seconds, |running| {
        for dtype in [DType::F32, DType::Bf16] {
            running("product, with passes");
            let problem = Problem::random(Model::of(&STACKS).with_type(dtype), &options, 2, 0);
            let [unfused, fused] = [false, true]
                .map(|fused| runner.run(&problem, &layout, &Settings { fused, ..usual.clone() }));
            let fused = fused?;
            // Only a fused step has a kernel that the unfused one lacks.
            let unfused = unfused?.remove(0);
            ran |= fused[0].product_kernels.iter().any(|it| !unfused.product_kernels.contains(it));
            let mismatch = unfused.first_mismatch(&fused, &problem.model, &layout)?;
            found = found.take().or(mismatch.map(|it| it.to_string()));
        }
        Ok(())
    })?;
    Ok(found
        .map_or(if ran { PassVerdict::Equal } else { PassVerdict::NotRun }, PassVerdict::Differs))
}
