//! The model over whole matrices, sixteen columns at a time.
//!
//! For values of moderate size, f32 and i32 lanes hold every intermediate of the model exactly.
//! Rows and columns with any other value (NaN, infinity, the far ends of bf16) go to [`dot`].

use ndarray::parallel::prelude::*;
use ndarray::{Array2, ArrayView2, Axis};

use super::dot;
use super::panel::{LANES, Lanes, Panel, ROWS};
use crate::Format;

/// The instructions that a product runs on. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simd {
    avx2: bool,
}

impl Simd {
    /// Plain Rust, which runs anywhere.
    pub const PORTABLE: Self = Self { avx2: false };

    /// The best that this processor has.
    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return Self { avx2: true };
        }
        Self::PORTABLE
    }

    /// A name for reports.
    pub fn name(self) -> &'static str {
        if self.avx2 { "AVX2" } else { "portable" }
    }
}

/// The elements of a product that are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// All of them.
    Whole,
    /// Those on and below the diagonal. The others hold either their value or zero.
    Lower,
}

/// `a·b` as the tensor core accumulates it, on all of rayon's threads.
///
/// # Panics
/// If `a` has not as many columns as `b` has rows.
pub fn product(a: ArrayView2<f32>, b: ArrayView2<f32>, operand: Format, part: Part) -> Array2<f32> {
    product_with(Simd::detect(), a, b, operand, part)
}

/// [`product`] on the given instructions.
///
/// # Panics
/// As [`product`].
pub fn product_with(
    simd: Simd,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
    operand: Format,
    part: Part,
) -> Array2<f32> {
    assert_eq!(a.ncols(), b.nrows(), "the inner sizes of a product must agree");
    let mut result = Array2::zeros((a.nrows(), b.ncols()));
    let panels = b.axis_chunks_iter(Axis(1), LANES).into_par_iter();
    let panels: Vec<Panel<LANES>> = panels.map(|columns| Panel::pack(columns, operand)).collect();

    let bands = result.axis_chunks_iter_mut(Axis(0), ROWS).into_par_iter();
    let rows = a.axis_chunks_iter(Axis(0), ROWS).into_par_iter();
    bands.zip(rows).enumerate().for_each(|(band_index, (mut band, rows))| {
        let left = Panel::<ROWS>::pack(rows.t(), operand);
        let wanted = match part {
            Part::Whole => panels.len(),
            Part::Lower => ((band_index + 1) * ROWS).div_ceil(LANES),
        };
        let tiles = band.axis_chunks_iter_mut(Axis(1), LANES).zip(&panels).take(wanted);
        for (panel_index, (mut tile, right)) in tiles.enumerate() {
            let sums = multiply(simd, &left, right, rows.nrows());
            for ((row, lane), sum) in tile.indexed_iter_mut() {
                *sum = if left.in_range[row] && right.in_range[lane] {
                    sums[row][lane]
                } else {
                    dot(rows.row(row), b.column(panel_index * LANES + lane), operand)
                };
            }
        }
    });
    result
}

/// One tile of the result: the first `rows` vectors of `left` against each vector of `right`.
fn multiply(simd: Simd, left: &Panel<ROWS>, right: &Panel<LANES>, rows: usize) -> [Lanes; ROWS] {
    let mut sums = [[0.0; LANES]; ROWS];
    for (a, b) in left.blocks.iter().zip(&right.blocks) {
        match simd {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: only `Simd::detect` sets the flag, after it has found AVX2.
            Simd { avx2: true } => unsafe { super::avx2::accumulate(a, b, &mut sums[..rows]) },
            _ => super::portable::accumulate(a, b, &mut sums[..rows]),
        }
    }
    sums
}
