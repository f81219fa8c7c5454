//! Refuses a run that is too large. Planning one can itself take minutes and gigabytes, so what needs
//! no plan is checked first.

use super::output::note;
use super::progress::Progress;
use crate::lab::model::Model;
use crate::lab::model::forecast::{self, Setup};
use crate::{Layout, Result};

/// Refuses a layout that is past a limit, and says so if a part of it does nothing.
pub(super) fn require_layout(model: &Model, layout: &Layout) -> Result<()> {
    if let Some(plain) = layout.without_experts().filter(|_| !model.has_stacks()) {
        note(format!("{layout} is the same as {plain} here, as the model has no stack of experts"));
    }
    model.check_layout(layout)
}

/// Refuses a model whose whole tensors alone would not fit in host memory.
pub(super) fn require_whole_tensors(model: &Model, advice: &str) -> Result<()> {
    forecast::require_host_bytes(forecast::host_bytes(model, &[], false), advice)
}

/// Refuses a run that is past a limit or would not fit in host memory. Returns the floating-point
/// operations of one step's products, on all ranks.
pub(super) fn require_runnable(setup: Setup, on_cpu: bool) -> Result<f64> {
    setup.model.check_layout(setup.layout)?;
    require_whole_tensors(setup.model, "")?;
    let _progress = Progress::doing("planning");
    let ranks = setup.totals()?;
    forecast::require_host_bytes(forecast::host_bytes(setup.model, &ranks, on_cpu), "")?;
    Ok(ranks.iter().map(|rank| rank.flops).sum())
}
