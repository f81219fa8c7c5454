//! The plan that only orthogonalises: from tensor 0's gradient slot to its weight slot.

use super::batch::{Batch, MatrixClass};
use super::builder::PlanBuilder;
use super::class::JobClass;
use super::graph::Plan;
use super::overlap::{self, Stage};
use crate::op::{Matrices, Move, Place, Role, Slot, SumSquares, Work};
use crate::{Iteration, Settings};

/// `direct` says, of the input and of the output, whether a product kernel can use it as it is.
pub(crate) fn plan_orthogonalize(
    [matrices, rows, columns]: [usize; 3],
    iteration: &Iteration,
    settings: &Settings,
    direct: [bool; 2],
) -> Plan {
    let mut builder = PlanBuilder::default();
    let (class, count) = (MatrixClass { rows, columns, iteration }, rows * columns);
    let (matrices, budget_bytes) =
        (if count == 0 { 0 } else { matrices }, settings.scratch_bytes());
    let may_overlap = settings.fused && direct == [true; 2];
    let overlapped =
        may_overlap.then(|| overlap::batch_sizes(class, matrices, budget_bytes)).flatten();
    let (sizes, batches, stages) = match overlapped.filter(|sizes| sizes.len() > 1) {
        Some(sizes) => {
            let counts: Vec<_> = sizes.iter().map(|&size| (class, size)).collect();
            (sizes, overlap::lay_out(&mut builder, &counts), overlap::stages(counts.len()))
        }
        None => {
            let job = JobClass { whole: class, pieces: &[] };
            let sizes = job.batch_sizes(matrices, budget_bytes, usize::MAX);
            let batches =
                sizes.iter().map(|&size| Batch::new(&mut builder, class, size, 0)).collect();
            let stages = (0..sizes.len())
                .flat_map(|i| [Stage::Prepare(i), Stage::Iterate(i), Stage::Finish(i)]);
            (sizes, batches, stages.map(|stage| (stage, false)).collect())
        }
    };

    let firsts: Vec<usize> =
        sizes.iter().scan(0, |done, size| Some(std::mem::replace(done, *done + size))).collect();
    let place = |role, batch: usize, index| {
        Place::consecutive(Slot::Tensor(0, role), (firsts[batch] + index) * count)
    };
    let whole = |role, batch| {
        let Place { slot, start, .. } = place(role, batch, 0);
        Matrices::packed(slot, start, rows, columns, columns)
    };
    for (stage, overlaps) in stages {
        builder.overlaps = overlaps;
        match stage {
            Stage::Prepare(i) => {
                let input = |index| place(Role::Gradient, i, index);
                let sums = |index| SumSquares {
                    source: input(index),
                    count,
                    sums: batches[i].sums(index),
                };
                builder.kernel(Work::SumSquares((0..sizes[i]).map(sums).collect()));
                let sources = (direct[0] && settings.fused).then(|| whole(Role::Gradient, i));
                batches[i].normalise(&mut builder, input, sources);
            }
            Stage::Iterate(i) => {
                batches[i].iterate(&mut builder, direct[1].then(|| whole(Role::Weight, i)))
            }
            Stage::Finish(_) if direct[1] => {}
            Stage::Finish(i) => {
                let copy = |index| Move {
                    source: batches[i].u(index),
                    target: place(Role::Weight, i, index),
                    count,
                };
                builder.kernel(Work::Copy((0..sizes[i]).map(copy).collect()));
            }
        }
    }
    builder.plan
}
