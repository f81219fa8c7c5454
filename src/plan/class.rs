//! What a job costs, and which jobs can share a batch.

use std::cmp::Reverse;
use std::hash::{Hash, Hasher};

use super::graph::{ALIGNMENT_BYTES, HALF_BYTES};
use super::matrix::MatrixClass;
use crate::model::Piece;
use crate::op::PAIR_BYTES;
use crate::rule::Stage;
use crate::{Coefficients, DType};

/// What jobs must share to be worked on together.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct JobClass<'a> {
    /// The matrix as it is stored.
    pub whole: MatrixClass<'a>,
    /// As `Distribution::pieces`.
    pub pieces: &'a [Vec<Piece>],
    pub stages: &'a [&'static Stage],
    /// As `Job::gathered_weights`.
    pub gathered_weights: Option<DType>,
}

/// A class, with the indices of its jobs.
pub(super) type ClassJobs<'a> = (JobClass<'a>, Vec<usize>);

/// Options that have been validated hold no NaN.
impl Eq for JobClass<'_> {}

/// Of the fields that can take many values.
impl Hash for JobClass<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let MatrixClass { rows, columns, iteration } = self.whole;
        (rows, columns, iteration.steps, &iteration.restarts).hash(state);
        self.pieces.iter().for_each(|group| group[0].size().hash(state));
        let table = match &iteration.coefficients {
            Coefficients::Custom(rows) => rows.as_flattened(),
            _ => &[],
        };
        // Adding 0 makes -0 and 0 alike, as they are to `==`.
        table.iter().chain([&iteration.eps]).for_each(|it| (it + 0.0).to_bits().hash(state));
    }
}

impl<'a> JobClass<'a> {
    pub fn of_piece(&self, piece: &Piece) -> MatrixClass<'a> {
        let [rows, columns] = piece.size();
        MatrixClass { rows, columns, ..self.whole }
    }

    /// The elements of the scratch in which a matrix with pieces is put together. Its pieces are
    /// iterated after that, a group at a time.
    pub fn stored_len(&self) -> usize {
        (self.whole.rows * self.whole.columns).next_multiple_of(ALIGNMENT_BYTES / HALF_BYTES)
    }

    /// What one job adds to the scratch.
    pub fn bytes(&self) -> usize {
        let groups = self.pieces.iter().map(|group| group.len() * self.of_piece(&group[0]).bytes());
        let own =
            groups.max().map_or(self.whole.bytes(), |most| self.stored_len() * HALF_BYTES + most);
        own + self.stage_bytes()
    }

    /// At most what its stages take of that: any weights, a factor table, and bytes for each line.
    fn stage_bytes(&self) -> usize {
        if self.stages.is_empty() {
            return 0;
        }
        let MatrixClass { rows, columns, .. } = self.whole;
        let lines = self.pieces.iter().map(|it| it.len() * it[0].rows.max(it[0].columns));
        let lines = lines.sum::<usize>().max(rows.max(columns));
        let weights = self.gathered_weights.map_or(0, |dtype| rows * columns * dtype.bytes());
        weights + lines * (Stage::LINE_BYTES + PAIR_BYTES) + 3 * ALIGNMENT_BYTES
    }

    /// Sorts the most expensive first, and keeps a shape apart from its transpose.
    pub fn order(&self) -> impl Ord + use<> {
        (Reverse(self.cost()), self.whole.rows)
    }

    pub fn cost(&self) -> u128 {
        let groups = self.pieces.iter().map(|it| it.len() as u128 * self.of_piece(&it[0]).cost());
        groups.reduce(|sum, cost| sum + cost).unwrap_or_else(|| self.whole.cost())
    }

    /// Cuts `count` jobs into the fewest batches that fit and are within `limit`.
    pub fn batch_sizes(&self, count: usize, budget_bytes: usize, limit: usize) -> Vec<usize> {
        let classes = self.pieces.iter().map(|group| self.of_piece(&group[0])).chain([self.whole]);
        let buffers = classes.map(|class| class.buffers()).max().unwrap_or(0);
        let affordable = budget_bytes.saturating_sub(buffers * ALIGNMENT_BYTES) / self.bytes();
        equal_parts(count, affordable.clamp(1, limit))
    }
}

/// The fewest parts of at most `most`, as equal as they can be.
pub(super) fn equal_parts(count: usize, most: usize) -> Vec<usize> {
    let parts = count.div_ceil(most);
    (0..parts).map(|part| (count + parts - 1 - part) / parts).collect()
}
