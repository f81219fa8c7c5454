//! What each operation writes, and where two desks differ in it.

use rayon::prelude::*;

use super::course::Course;
use super::desk::Desk;
use crate::kernel::BLOCK;
use crate::lab::mirror::Mirrors;
use crate::plan::{Arena, Place, Role, Slot, Span, Work};
use crate::{DType, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Quantity {
    State(Role),
    Direction,
    /// These alone are f64. Their places count in eights of bytes.
    BlockSums,
    Factors,
    Result,
    Shifted,
}

/// One of an operation's results.
pub(super) struct Written {
    pub quantity: Quantity,
    /// For each matrix.
    pub places: Vec<Place>,
    pub size: [usize; 2],
    /// Above the diagonal, a symmetric result need not be in memory.
    lower: bool,
}

/// An element that differs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spot {
    pub matrix: usize,
    pub coordinate: [usize; 2],
    pub expected: f64,
    pub found: f64,
}

impl Spot {
    fn distance(&self) -> f64 {
        Some((self.found - self.expected).abs())
            .filter(|distance| !distance.is_nan())
            .unwrap_or(f64::INFINITY)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Spread {
    pub count: usize,
    pub first: Spot,
    pub largest: Spot,
}

impl Spread {
    fn then(self, later: Self) -> Self {
        let largest = if later.largest.distance() > self.largest.distance() {
            later.largest
        } else {
            self.largest
        };
        Self { count: self.count + later.count, first: self.first, largest }
    }
}

/// In the order in which they are worked out.
pub(super) fn written_by(course: &Course, work: &Work) -> Vec<Written> {
    let (matrix, vector) = ([course.shape.rows, course.shape.columns], [1, course.vector_len]);
    let scalars = |start: usize, bytes: usize| {
        Place::consecutive(Slot::Workspace(Arena::Scratch, DType::F32), start / bytes)
    };
    let written =
        |quantity, size, places: Vec<Place>| Written { quantity, places, size, lower: false };
    let sums = |starts: Vec<usize>| {
        let places = starts.into_iter().map(|start| scalars(start, 8)).collect();
        written(Quantity::BlockSums, [1, (matrix[0] * matrix[1]).div_ceil(BLOCK)], places)
    };
    let state = |role, size, spans: Vec<&Span>| {
        written(Quantity::State(role), size, spans.iter().map(|span| span.place(role)).collect())
    };
    match work {
        Work::Momentum(items) => vec![
            state(Role::Momentum, matrix, items.iter().map(|item| &item.span).collect()),
            written(
                Quantity::Direction,
                matrix,
                items.iter().filter_map(|item| item.direction).collect(),
            ),
            sums(items.iter().filter_map(|item| item.sums).collect()),
        ],
        Work::SumSquares(items) => vec![sums(items.iter().map(|item| item.sums).collect())],
        Work::Norms(norms) => {
            let places = (0..norms.matrices).map(|index| scalars(norms.factors + 8 * index, 4));
            vec![written(Quantity::Factors, [1, 2], places.collect())]
        }
        Work::Normalise { moves, .. } | Work::Copy(moves) => {
            vec![written(Quantity::Result, matrix, moves.iter().map(|item| item.target).collect())]
        }
        Work::Product(product) => {
            let results = [(Quantity::Result, product.d)]
                .into_iter()
                .chain(product.shifted.map(|(_, q)| (Quantity::Shifted, q)));
            let results = results.map(|(quantity, d)| {
                let places = (0..product.batch).map(|index| d.matrix(index)).collect();
                Written {
                    quantity,
                    places,
                    size: [d.rows, d.columns],
                    lower: product.form.is_symmetric(),
                }
            });
            results.collect()
        }
        Work::Update(items) => {
            vec![state(Role::Weight, matrix, items.iter().map(|item| &item.span).collect())]
        }
        Work::AdamW(spans) => [Role::Momentum, Role::Variance, Role::Weight]
            .map(|role| state(role, vector, spans.iter().collect()))
            .into(),
        Work::QkClip(items) => {
            vec![state(Role::Weight, vector, items.iter().map(|item| &item.span).collect())]
        }
        Work::Reduce(reduce) => {
            vec![written(Quantity::Result, [1, reduce.count], vec![reduce.target])]
        }
        Work::Exchange(_) | Work::Fetch(_) | Work::WriteBack(_) => Vec::new(),
    }
}

impl Written {
    /// `None` for f64.
    pub fn dtype(&self, desk: &Desk) -> Result<Option<DType>> {
        Ok(Some(desk.tensor(self.places[0].slot)?.dtype())
            .filter(|_| self.quantity != Quantity::BlockSums))
    }

    /// `None` if the bits are equal.
    pub fn compare(
        &self,
        expected: &Desk,
        found: &Desk,
        mirrors: &mut Mirrors,
    ) -> Result<Option<Spread>> {
        let ([rows, columns], first, dtype) = (self.size, self.places[0], self.dtype(expected)?);
        let size = dtype.map_or(8, DType::bytes);
        let stride = if first.columns == first.stride { columns } else { first.stride };
        let end = self.places[self.places.len() - 1].start + (rows - 1) * stride + columns;
        let value = |bytes: &[u8]| {
            dtype.map_or_else(
                || bytemuck::pod_read_unaligned(bytes),
                |dtype| dtype.to_values(bytes)[0].into(),
            )
        };

        let scan = |expected: &[u8], found: &[u8]| {
            let of_row = |index: usize| {
                let (matrix, row) = (index / rows, index % rows);
                let start = size * (self.places[matrix].start - first.start + row * stride);
                let bytes = start..start + size * if self.lower { row + 1 } else { columns };
                let (expected, found) =
                    Some((&expected[bytes.clone()], &found[bytes])).filter(|(a, b)| a != b)?;
                let pairs = expected
                    .chunks(size)
                    .zip(found.chunks(size))
                    .enumerate()
                    .filter(|(_, (a, b))| a != b);
                let spots = pairs.map(|(column, (a, b))| Spot {
                    matrix,
                    coordinate: [row, column],
                    expected: value(a),
                    found: value(b),
                });
                spots
                    .map(|spot| Spread { count: 1, first: spot, largest: spot })
                    .reduce(Spread::then)
            };
            (0..self.places.len() * rows)
                .into_par_iter()
                .filter_map(of_row)
                .reduce_with(Spread::then)
        };
        let (expected, found) = (expected.tensor(first.slot)?, found.tensor(first.slot)?);
        mirrors.look([expected.memory(), found.memory()], size * first.start..size * end, scan)
    }
}
