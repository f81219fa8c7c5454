//! Hides passes over memory behind products. While one batch is iterated, the one before it is updated
//! and the one after it is normalised.
//!
//! The scratch is three regions, which take turns. Two are the running batch's. The third has the
//! U of the batch before, and then the X of the batch after.

use super::batch::{Batch, MatrixClass};
use super::builder::PlanBuilder;
use super::class::equal_parts;
use super::graph::ALIGNMENT_BYTES;

const REGIONS: usize = 3;

/// What is done to a batch, which is given by its index.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// All that comes before the products.
    Prepare(usize),
    Iterate(usize),
    /// All that comes after them.
    Finish(usize),
}

/// The stages of this many batches in order, each with whether it overlaps the next `Iterate`.
pub(super) fn stages(batches: usize) -> Vec<(Stage, bool)> {
    let mut all = vec![(Stage::Prepare(0), false)];
    for batch in 0..batches {
        all.extend(batch.checked_sub(1).map(|previous| (Stage::Finish(previous), true)));
        all.extend((batch + 1 < batches).then_some((Stage::Prepare(batch + 1), true)));
        all.push((Stage::Iterate(batch), false));
    }
    all.extend(batches.checked_sub(1).map(|last| (Stage::Finish(last), false)));
    all
}

/// Cuts `count` matrices into batches that can overlap. `None` if they cannot, or if a batch would be
/// a lone matrix, whose products are too few to hide anything.
pub(super) fn batch_sizes(
    class: MatrixClass,
    count: usize,
    budget_bytes: usize,
) -> Option<Vec<usize>> {
    let region_bytes = (budget_bytes / REGIONS).saturating_sub(class.buffers() * ALIGNMENT_BYTES);
    let most = region_bytes / class.region_bytes();
    let sizes = (class.can_overlap() && most > 0).then(|| equal_parts(count, most))?;
    sizes.iter().all(|&size| size > 1).then_some(sizes)
}

/// Gives each batch, which is a class and a count, its two regions.
pub(super) fn lay_out<'a>(
    builder: &mut PlanBuilder,
    batches: &[(MatrixClass<'a>, usize)],
) -> Vec<Batch<'a>> {
    let bytes = batches.iter().map(|(class, count)| {
        count * class.region_bytes() + (class.buffers() - 1) * ALIGNMENT_BYTES
    });
    let region_bytes = bytes.max().unwrap_or(0).next_multiple_of(ALIGNMENT_BYTES);
    let [mut first, mut second, mut other] = [0, 1, 2].map(|region| region * region_bytes);
    let place = |&(class, count): &(MatrixClass<'a>, usize)| {
        let batch = Batch::in_regions(builder, class, count, [first, second]);
        let (u, free) = if class.ends_in_first_x() { (first, second) } else { (second, first) };
        (first, second, other) = (other, free, u);
        batch
    };
    batches.iter().map(place).collect()
}

/// Puts the smallest batches at the two ends, as the first one's passes and the last one's are not hidden.
pub(super) fn smallest_outside<T>(mut batches: Vec<T>, size: impl Fn(&T) -> usize) -> Vec<T> {
    batches.sort_by_key(size);
    let (mut rising, mut falling) = (Vec::new(), Vec::new());
    for (index, batch) in batches.into_iter().enumerate() {
        if index % 2 == 0 { &mut rising } else { &mut falling }.push(batch);
    }
    rising.into_iter().chain(falling.into_iter().rev()).collect()
}
