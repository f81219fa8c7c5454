//! The plan that only orthogonalises: from tensor 0's gradient slot to its weight slot.

use super::batch::Batch;
use super::builder::PlanBuilder;
use super::class::JobClass;
use super::graph::Plan;
use super::matrix::MatrixClass;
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
    let mut done = 0;
    let matrices = if count == 0 { 0 } else { matrices };
    let job = JobClass { whole: class, pieces: &[], stages: &[], gathered_weights: None };
    for size in job.batch_sizes(matrices, settings.scratch_bytes(), usize::MAX) {
        let batch = Batch::new(&mut builder, class, size, 0);
        let place = |role, index| Place::consecutive(Slot::Tensor(0, role), (done + index) * count);
        let input = |index| place(Role::Gradient, index);
        let sums = (0..size).map(|i| SumSquares { source: input(i), count, sums: batch.sums(i) });
        builder.kernel(Work::SumSquares(sums.collect()));

        let [sources, output] =
            [(Role::Gradient, direct[0]), (Role::Weight, direct[1])].map(|(role, direct)| {
                let Place { slot, start, .. } = place(role, 0);
                direct.then_some(Matrices::packed(slot, start, rows, columns, columns))
            });
        batch.normalise(&mut builder, input, sources.filter(|_| settings.fused));
        batch.iterate(&mut builder, output);
        if output.is_none() {
            let target = |index| place(Role::Weight, index);
            let moves = (0..size).map(|i| Move { source: batch.u(i), target: target(i), count });
            builder.kernel(Work::Copy(moves.collect()));
        }
        done += size;
    }
    builder.plan
}
