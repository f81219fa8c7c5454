//! Groups small batches of different shapes, which then share their launches: one for momentum, one
//! for the update, and one for the products if the backend can do that.

use super::batch::Batch;
use super::class::ClassJobs;
use super::graph::ALIGNMENT_BYTES;
use super::matrix::{MAX_RESIDENT_SIDE, MatrixClass};
use super::planner::Planner;
use super::traffic::Traffic;
use crate::op::MAX_MIXED;
use crate::{ProductKernel, Settings};

/// The side of the pieces that tiles are made of.
const PIECE: usize = 64;
/// With more pieces in each symmetric product, a batch keeps an H100 busy by itself, and gains more
/// from hiding its passes.
const MOST_PIECES: usize = 400;
/// Up to this short side, the kernel for thin matrices is faster than any tiles.
const THIN_SIDE: usize = 48;
/// The resident kernel normalises as it loads, but not in a mix. Past this many elements, that saves
/// more time than sharing launches would.
const MOST_RESIDENT_ELEMENTS: usize = 1 << 22;

impl<'a> Planner<'a> {
    /// Takes the classes that can be mixed out of the list, and returns them mix by mix.
    pub fn take_mixes(&self, classes: &mut Vec<ClassJobs<'a>>) -> Vec<Vec<ClassJobs<'a>>> {
        let Settings { product, kernel_dir, .. } = self.schedule.request.settings;
        // A kernel that the user has chosen or edited gets one batch at a time, as `kernels check` gives it.
        let may_mix = self.can_fuse() && *product == ProductKernel::Auto && kernel_dir.is_none();
        if may_mix { take_small(classes, self.budget_bytes) } else { Vec::new() }
    }

    /// Takes the batches of one mix from momentum to the update. Each has its own part of the scratch.
    pub fn mix(&mut self, classes: &[ClassJobs], traffic: &Traffic) {
        let (mut batches, mut start) = (Vec::new(), 0);
        for members @ (class, jobs) in classes {
            batches.push(Batch::new(&mut self.builder, class.whole, jobs.len(), start));
            start += scratch_bytes(members);
        }
        let own = || batches.iter().zip(classes.iter().map(|(_, jobs)| jobs));
        let jobs = Vec::from_iter(own().flat_map(|(_, jobs)| jobs).copied());
        let places =
            Vec::from_iter(own().flat_map(|(it, jobs)| (0..jobs.len()).map(move |at| (it, at))));

        let target = |(batch, at): (&Batch, usize)| (batch.direction(at), Some(batch.sums(at)));
        self.assemble(|at| target(places[at]), &jobs, traffic);
        for batch in &batches {
            batch.normalise(&mut self.builder, |at| batch.direction(at), None);
        }
        self.builder.is_mixed = true;
        batches.iter().for_each(|batch| batch.iterate(&mut self.builder, None));
        self.builder.is_mixed = false;
        let stages = |(batch, jobs): (&Batch, &Vec<usize>)| {
            self.stages(|at| batch.u(at), (batch.spare, None), jobs, traffic)
        };
        let tables = Vec::from_iter(own().flat_map(stages));
        self.distribute(|at| places[at].0.u(places[at].1), &tables, &jobs, traffic);
    }
}

/// The scratch that a batch of a mix has to itself.
fn scratch_bytes((class, jobs): &ClassJobs) -> usize {
    let padding = class.whole.buffers() * ALIGNMENT_BYTES;
    (jobs.len() * class.bytes() + padding).next_multiple_of(ALIGNMENT_BYTES)
}

fn is_small(MatrixClass { rows, columns, .. }: MatrixClass, count: usize) -> bool {
    match rows.min(columns) {
        short if short <= THIN_SIDE => false,
        short if short <= MAX_RESIDENT_SIDE && count * rows * columns > MOST_RESIDENT_ELEMENTS => {
            false
        }
        short => count * (1..=short.div_ceil(PIECE)).sum::<usize>() <= MOST_PIECES,
    }
}

/// Takes the small classes out of the list, unless there is only one, and deals them out into mixes.
/// Dealing them by cost gives each mix some expensive batches and some cheap ones.
fn take_small<'a>(
    classes: &mut Vec<ClassJobs<'a>>,
    budget_bytes: usize,
) -> Vec<Vec<ClassJobs<'a>>> {
    let can_mix = |members @ (class, jobs): &ClassJobs| {
        let fits = scratch_bytes(members) <= budget_bytes / MAX_MIXED;
        fits && class.pieces.is_empty() && is_small(class.whole, jobs.len())
    };
    if classes.iter().filter(|members| can_mix(members)).count() < 2 {
        return Vec::new();
    }
    let mut small = Vec::from_iter(classes.extract_if(.., |members| can_mix(members)));
    small.sort_by_cached_key(|(class, jobs)| std::cmp::Reverse(class.cost() * jobs.len() as u128));
    let count = small.len().div_ceil(MAX_MIXED);
    (0..count).map(|first| small.iter().skip(first).step_by(count).cloned().collect()).collect()
}
