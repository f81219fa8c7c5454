//! The plan that only orthogonalises: from tensor 0's gradient slot to its weight slot.

use super::batch::{Batch, Kind};
use super::{Builder, Matrices, Move, Place, Plan, Role, Slot, SumSquares, Work};
use crate::{Iteration, Settings};

/// With `direct`, the output can be a product's result as it is, and needs no copy.
pub(crate) fn plan_orthogonalize(
    [matrices, rows, columns]: [usize; 3],
    iteration: &Iteration,
    settings: &Settings,
    direct: bool,
) -> Plan {
    let mut builder = Builder::default();
    let (kind, count) = (Kind { rows, columns, iteration }, rows * columns);
    let mut done = 0;
    let matrices = if count == 0 { 0 } else { matrices };
    for size in kind.batch_sizes(matrices, settings.scratch_bytes(), usize::MAX) {
        let batch = Batch::new(&mut builder, kind, size);
        let place = |role, index| Place::consecutive(Slot::Tensor(0, role), (done + index) * count);
        let input = |index| place(Role::Gradient, index);
        let sums = (0..size).map(|index| SumSquares {
            source: input(index),
            count,
            sums: batch.sums(index),
        });
        builder.kernel(Work::SumSquares(sums.collect()));

        let Place { slot, start, .. } = place(Role::Weight, 0);
        let output = direct.then_some(Matrices { slot, start, rows, columns, stride: columns });
        let u = batch.iterate(&mut builder, input, output);
        if !direct {
            let moves = (0..size).map(|i| Move {
                source: u.matrix(i),
                target: place(Role::Weight, i),
                count,
            });
            builder.kernel(Work::Copy(moves.collect()));
        }
        done += size;
    }
    builder.plan
}
