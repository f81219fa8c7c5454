//! Checks the kernels of the other rules and of clipping, and those options in the usual kernels.

use std::time::Duration;

use super::watchdog::with_watchdog;
use crate::inspect::KernelConfig;
use crate::lab::{Model, Problem, RankRunner, RunResult};
use crate::{DType, Device, Layout, Options, Result, Settings};

/// The kernels that only these steps launch.
pub const RULE_KERNELS: [&str; 6] =
    ["grad_norm", "line_sums", "normuon", "scale_lines", "hyperball", "hyperball_update"];

/// Compares steps of the edited kernels with those of the shipped ones, and says where they first
/// differ. Column shards and odd sizes take the kernels' slower paths.
pub fn check_rules(device: &Device, settings: &Settings, seconds: u32) -> Result<Option<String>> {
    let shapes: [(&str, &[usize]); 3] = [("a", &[300, 40]), ("b", &[33, 301]), ("norm", &[5001])];
    let model = Model::of(&shapes).with_type(DType::Bf16);
    let common = Options {
        lr: 0.1,
        momentum_type: DType::Bf16,
        stochastic_rounding: true,
        max_grad_norm: Some(0.1),
        ..Options::default()
    };
    let rules = [
        Options { normuon: true, cautious_weight_decay: true, ..common.clone() },
        Options { hyperball: true, ..common },
    ];
    // A folder from before these options is refused wherever one is asked for.
    if KernelConfig::load(settings)?.sources.require_options(&rules[0]).is_err() {
        return Ok(None);
    }
    let runner = RankRunner::local(device, Duration::from_secs(seconds.into()));
    let (kernel_dir, inexact) = (settings.kernel_dir.clone(), settings.inexact);
    let edited = Settings { kernel_dir, inexact, ..Settings::default() };
    let mut found = None;
    with_watchdog(seconds, |running| {
        running("a step with the other rules");
        for (options, layout) in itertools::iproduct!(&rules, ["single", "fsdp2_tp2"]) {
            let (problem, layout) =
                (Problem::random(model.clone(), options, 2, 0), layout.parse::<Layout>()?);
            let shipped = runner.run(&problem, &layout, &Settings::default())?;
            let shipped = RunResult::assemble(&shipped, &model, &layout)?;
            let ranks = runner.run(&problem, &layout, &edited)?;
            found = found.take().or(shipped.first_mismatch(&ranks, &model, &layout)?);
        }
        Ok(())
    })?;
    Ok(found.map(|mismatch| mismatch.to_string()))
}
