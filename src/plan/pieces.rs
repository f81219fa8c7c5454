//! Matrices that are rearranged into pieces. Such a matrix travels and is updated as it is stored, so
//! no layout need know of its pieces. Its owner takes them out, iterates them and puts them back.

use std::ops::Range;

use super::batch::Batch;
use super::builder::PlanBuilder;
use super::class::JobClass;
use super::graph::HALF_BYTES;
use super::job::Job;
use super::request::TensorSpec;
use crate::model::Piece;
use crate::op::{Arena, Move, Place, Slot, SumSquares, Transpose, Work};
use crate::{DType, Scale, Settings};

/// Where the matrix at this position of a batch is put together, as d and later as U.
pub(super) fn stored(class: &JobClass, position: usize, dtype: DType) -> Place {
    let (start, columns) = (position * class.stored_len(), class.whole.columns);
    Place { slot: Slot::Workspace(Arena::Scratch, dtype), start, columns, stride: columns }
}

/// Replaces d by U in `count` stored matrices.
pub(super) fn iterate(
    builder: &mut PlanBuilder,
    class: &JobClass,
    count: usize,
    settings: &Settings,
) {
    for group in class.pieces {
        let (first, at) = (&group[0], count * class.stored_len() * HALF_BYTES);
        let batch = Batch::new(builder, class.of_piece(first), count * group.len(), at);
        // Each piece of each matrix, with its index in the batch.
        let places = |dtype| {
            let wholes = (0..count).map(move |position| stored(class, position, dtype));
            let place = |whole: Place, Piece { start, run, period, .. }: Piece| Place {
                start: whole.start + start,
                columns: run,
                stride: period,
                ..whole
            };
            wholes.flat_map(move |whole| group.iter().map(move |&it| place(whole, it))).enumerate()
        };

        let taken = places(DType::Bf16).map(|(index, piece)| (piece, batch.direction(index)));
        builder.kernel(rearrange(taken, [first.rows, first.columns], first.transposed));
        if settings.calls_function {
            batch.call_function(builder);
        } else {
            let (d, len) = (|index| batch.direction(index), first.rows * first.columns);
            let sums = |index| SumSquares { source: d(index), count: len, sums: batch.sums(index) };
            builder.kernel(Work::SumSquares((0..count * group.len()).map(sums).collect()));
            batch.normalise(builder, d, batch.directions().filter(|_| settings.fused));
            batch.iterate(builder, None);
        }
        let put_back = places(class.whole.iteration.operand).map(|(i, piece)| (batch.u(i), piece));
        builder.kernel(rearrange(put_back, first.size(), first.transposed));
    }
}

/// `size` is that of each source.
fn rearrange(pairs: impl Iterator<Item = (Place, Place)>, size: [usize; 2], turn: bool) -> Work {
    let count = size[0] * size[1];
    match turn {
        true => Work::Transpose(
            pairs.map(|(source, target)| Transpose { source, target, size }).collect(),
        ),
        false => Work::Copy(pairs.map(|(source, target)| Move { source, target, count }).collect()),
    }
}

/// The scale of the whole matrix's update, unless its pieces differ in that.
fn common_scale(job: &Job, scale: Scale) -> Option<f64> {
    if job.seen.is_some() {
        // A factor table takes its place.
        return Some(1.0);
    }
    let sizes = job.distribution.pieces.iter().map(|group| group[0].size());
    let mut scales = sizes.map(|[rows, columns]| scale.of(rows, columns));
    let first = scales.next().unwrap_or_else(|| scale.of(job.matrix().rows, job.matrix().columns));
    scales.all(|other| other == first).then_some(first)
}

/// Cuts a run of a rank's block into runs that each have one scale.
pub(super) fn by_scale(
    job: &Job,
    spec: &TensorSpec,
    rank: usize,
    elements: Range<usize>,
) -> Vec<(Range<usize>, f64)> {
    if let Some(scale) = common_scale(job, spec.scale) {
        return vec![(elements, scale)];
    }
    let (mut runs, mut local) = (Vec::new(), elements.start);
    for mut whole in job.distribution.ranks[rank].block.runs(&spec.shape, elements) {
        while let Some((piece, left)) = piece_at(job, whole.start).filter(|_| !whole.is_empty()) {
            let (len, [rows, columns]) = (left.min(whole.len()), piece.size());
            runs.push((local..local + len, spec.scale.of(rows, columns)));
            (local, whole.start) = (local + len, whole.start + len);
        }
    }
    runs
}

/// The piece that has this element of the tensor, and how many elements of its run are left.
fn piece_at(job: &Job, element: usize) -> Option<(&Piece, usize)> {
    job.distribution.pieces.iter().flatten().find_map(|piece| {
        let into_run = ((element - job.matrix().start) % piece.period).checked_sub(piece.start)?;
        (into_run < piece.run).then(|| (piece, piece.run - into_run))
    })
}
