//! What each operation writes, and where two harnesses differ in it.

use rayon::prelude::*;

use super::harness::KernelHarness;
use super::readback::Readback;
use super::test_plan::TestPlan;
use crate::inspect::{Arena, BLOCK, Normalise, Place, Role, Slot, Span, Work};
use crate::{DType, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Quantity {
    /// One of a tensor's buffers.
    State(usize, Role),
    Direction,
    /// The only f64 output. Its places count 8-byte elements.
    BlockSums,
    Factors,
    Result,
    /// Q = Z + a·I, a product's second output.
    Shifted,
}

/// One of an operation's results.
pub(super) struct OpOutput {
    pub quantity: Quantity,
    /// For each matrix.
    pub places: Vec<Place>,
    pub size: [usize; 2],
    /// Above the diagonal, a symmetric result need not be in memory.
    lower: bool,
}

/// An element that differs.
#[derive(Clone, Copy, Debug)]
pub(super) struct ElementDiff {
    pub matrix: usize,
    pub coordinate: [usize; 2],
    pub expected: f64,
    pub found: f64,
}

impl ElementDiff {
    fn distance(&self) -> f64 {
        let distance = (self.found - self.expected).abs();
        if distance.is_nan() { f64::INFINITY } else { distance }
    }
}

/// The elements of one output that differ.
#[derive(Clone, Copy)]
pub(super) struct DiffSummary {
    pub count: usize,
    pub first: ElementDiff,
    pub largest: ElementDiff,
}

impl DiffSummary {
    fn then(self, later: Self) -> Self {
        let grows = later.largest.distance() > self.largest.distance();
        let largest = if grows { later.largest } else { self.largest };
        Self { count: self.count + later.count, first: self.first, largest }
    }
}

/// An operation's outputs, in the order in which it computes them.
pub(super) fn outputs_of(test: &TestPlan, work: &Work) -> Vec<OpOutput> {
    let (matrix, vector) = ([test.shape.rows, test.shape.columns], [1, test.vector_len]);
    let scratch = Slot::Workspace(Arena::Scratch, DType::F32);
    let scalars = |start: usize, bytes: usize| Place::consecutive(scratch, start / bytes);
    let output = |quantity, size, places| OpOutput { quantity, places, size, lower: false };
    let sums = |starts: Vec<usize>| {
        let places = starts.into_iter().map(|start| scalars(start, 8)).collect();
        output(Quantity::BlockSums, [1, (matrix[0] * matrix[1]).div_ceil(BLOCK)], places)
    };
    let state = |role, size, spans: Vec<&Span>| {
        let places = spans.iter().map(|span| span.place(role)).collect();
        output(Quantity::State(spans[0].tensor, role), size, places)
    };
    match work {
        Work::Momentum(items) => vec![
            state(items[0].state, matrix, items.iter().map(|item| &item.span).collect()),
            output(Quantity::Direction, matrix, items.iter().flat_map(|it| it.direction).collect()),
            sums(items.iter().filter_map(|item| item.sums).collect()),
        ],
        Work::SumSquares(items) => vec![sums(items.iter().map(|item| item.sums).collect())],
        Work::Norms(norms) => {
            let places = (0..norms.matrices).map(|index| scalars(norms.factors + 8 * index, 4));
            vec![output(Quantity::Factors, [1, 2], places.collect())]
        }
        Work::Normalise(Normalise { moves, .. }) | Work::Copy(moves) => {
            vec![output(Quantity::Result, matrix, moves.iter().map(|item| item.target).collect())]
        }
        Work::Transpose(items) => {
            let places = items.iter().map(|item| item.target).collect();
            vec![output(Quantity::Result, [matrix[1], matrix[0]], places)]
        }
        Work::Product(product) => {
            let shifted = product.shifted.map(|(_, q)| (Quantity::Shifted, q));
            let results = [(Quantity::Result, product.d)].into_iter().chain(shifted);
            let results = results.map(|(quantity, d)| {
                let places = (0..product.batch).map(|index| d.matrix(index)).collect();
                let (size, lower) = ([d.rows, d.columns], product.form.is_symmetric());
                OpOutput { quantity, places, size, lower }
            });
            results.collect()
        }
        Work::Update(items) => {
            vec![state(Role::Weight, matrix, items.iter().map(|item| &item.span).collect())]
        }
        Work::AdamW(items) => [items[0].moments[0], items[0].moments[1], Role::Weight]
            .map(|role| state(role, vector, items.iter().map(|item| &item.span).collect()))
            .into(),
        Work::QkClip(items) => {
            vec![state(Role::Weight, vector, items.iter().map(|item| &item.span).collect())]
        }
        Work::Reduce(items) => {
            vec![output(Quantity::Result, [1, items[0].count], vec![items[0].target])]
        }
        // The test plan has no others.
        _ => Vec::new(),
    }
}

impl OpOutput {
    /// `None` for f64.
    pub fn dtype(&self, harness: &KernelHarness) -> Result<Option<DType>> {
        Ok(Some(harness.tensor(self.places[0].slot)?.dtype())
            .filter(|_| self.quantity != Quantity::BlockSums))
    }

    /// `None` if the bits are equal.
    pub fn compare(
        &self,
        expected: &KernelHarness,
        found: &KernelHarness,
        readback: &mut Readback,
    ) -> Result<Option<DiffSummary>> {
        let ([rows, columns], first, dtype) = (self.size, self.places[0], self.dtype(expected)?);
        let size = dtype.map_or(8, DType::bytes);
        let stride = if first.columns == first.stride { columns } else { first.stride };
        let end = self.places[self.places.len() - 1].start + (rows - 1) * stride + columns;
        let value = |bytes: &[u8]| match dtype {
            Some(dtype) => dtype.to_values(bytes)[0].into(),
            None => bytemuck::pod_read_unaligned(bytes),
        };

        let scan = |expected: &[u8], found: &[u8]| {
            let of_row = |index: usize| {
                let (matrix, row) = (index / rows, index % rows);
                let start = size * (self.places[matrix].start - first.start + row * stride);
                let bytes = start..start + size * if self.lower { row + 1 } else { columns };
                let (expected, found) =
                    Some((&expected[bytes.clone()], &found[bytes])).filter(|(a, b)| a != b)?;
                let pairs = expected.chunks(size).zip(found.chunks(size)).enumerate();
                let summaries = pairs.filter(|(_, (a, b))| a != b).map(|(column, (a, b))| {
                    let (expected, found) = (value(a), value(b));
                    let diff = ElementDiff { matrix, coordinate: [row, column], expected, found };
                    DiffSummary { count: 1, first: diff, largest: diff }
                });
                summaries.reduce(DiffSummary::then)
            };
            let all_rows = (0..self.places.len() * rows).into_par_iter();
            all_rows.filter_map(of_row).reduce_with(DiffSummary::then)
        };
        let (expected, found) = (expected.tensor(first.slot)?, found.tensor(first.slot)?);
        readback.compare([expected.memory(), found.memory()], size * first.start..size * end, scan)
    }
}
