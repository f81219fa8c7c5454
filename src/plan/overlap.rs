//! Hides passes over memory behind products. While one batch is iterated, the one before it is updated
//! and the one after it is normalised.
//!
//! The scratch is three regions, which take turns. Two are the running batch's. The third has the
//! U of the batch before, and then the X of the batch after.

use super::batch::Batch;
use super::builder::PlanBuilder;
use super::class::{ClassJobs, JobClass, equal_parts};
use super::graph::ALIGNMENT_BYTES;
use super::matrix::MatrixClass;

const REGIONS: usize = 3;

/// What is done to a batch, which is given by its index.
#[derive(Clone, Copy)]
pub(super) enum BatchStep {
    /// All that comes before the products.
    Prepare(usize),
    Iterate(usize),
    /// All that comes after them.
    Finish(usize),
}

/// The steps of this many batches in order, each with whether it overlaps the next `Iterate`.
pub(super) fn steps(batches: usize) -> Vec<(BatchStep, bool)> {
    let mut all = vec![(BatchStep::Prepare(0), false)];
    for batch in 0..batches {
        all.extend(batch.checked_sub(1).map(|previous| (BatchStep::Finish(previous), true)));
        all.extend((batch + 1 < batches).then_some((BatchStep::Prepare(batch + 1), true)));
        all.push((BatchStep::Iterate(batch), false));
    }
    all.extend(batches.checked_sub(1).map(|last| (BatchStep::Finish(last), false)));
    all
}

/// Matrices of one class, each given by its job.
type Members<'a> = (MatrixClass<'a>, Vec<usize>);

/// Cuts each class of jobs into batches, or if it cannot overlap, adds it to `others`. The classes with
/// the smallest batches go to the two ends, where one batch's passes have no products to hide behind.
pub(super) fn batches<'a>(
    classes: Vec<ClassJobs<'a>>,
    budget_bytes: usize,
    others: &mut Vec<usize>,
) -> Vec<Members<'a>> {
    let mut cut = Vec::new();
    for (JobClass { whole, .. }, mut jobs) in classes {
        if let Some(sizes) = batch_sizes(whole, jobs.len(), budget_bytes) {
            cut.push(Vec::from_iter(
                sizes.into_iter().map(|size| (whole, Vec::from_iter(jobs.drain(..size)))),
            ));
        }
        others.extend(jobs);
    }
    cut.sort_by_key(|batches| batches[0].0.rows * batches[0].0.columns * batches[0].1.len());
    let (rising, falling) = (cut.iter().step_by(2), cut.iter().skip(1).step_by(2).rev());
    rising.chain(falling).flatten().cloned().collect()
}

/// Cuts `count` matrices into batches that can overlap. `None` if they cannot, or if a batch would be
/// a lone matrix, whose products are too few to hide anything.
fn batch_sizes(class: MatrixClass, count: usize, budget_bytes: usize) -> Option<Vec<usize>> {
    let region_bytes = (budget_bytes / REGIONS).saturating_sub(class.buffers() * ALIGNMENT_BYTES);
    let most = region_bytes / class.region_bytes();
    let sizes = (class.can_overlap() && most > 0).then(|| equal_parts(count, most))?;
    sizes.iter().all(|&size| size > 1).then_some(sizes)
}

/// Gives each batch its two regions.
pub(super) fn lay_out<'a>(builder: &mut PlanBuilder, batches: &[Members<'a>]) -> Vec<Batch<'a>> {
    let bytes = batches.iter().map(|(class, jobs)| {
        jobs.len() * class.region_bytes() + (class.buffers() - 1) * ALIGNMENT_BYTES
    });
    let region_bytes = bytes.max().unwrap_or(0).next_multiple_of(ALIGNMENT_BYTES);
    let [mut first, mut second, mut other] = [0, 1, 2].map(|region| region * region_bytes);
    let place = |(class, jobs): &Members<'a>| {
        let batch = Batch::in_regions(builder, *class, jobs.len(), [first, second]);
        let (u, free) = if class.ends_in_first_x() { (first, second) } else { (second, first) };
        (first, second, other) = (other, free, u);
        batch
    };
    batches.iter().map(place).collect()
}
