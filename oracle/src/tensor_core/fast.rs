//! The model over whole matrices, sixteen columns at a time.
//!
//! For values of moderate size, f32 and i32 lanes hold every intermediate of the model exactly.
//! Rows and columns with any other value (NaN, infinity, the far ends of bf16) go to [`TensorCore::dot`].

use ndarray::parallel::prelude::*;
use ndarray::{Array2, ArrayView2, Axis};

use super::panel::{LANES, Lanes, Panel, ROWS};
use super::plain::{Adder, TensorCore};
use super::portable;
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};
use crate::Format;

/// The instructions that a product runs on. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simd(Instructions);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Simd {
    /// Plain Rust, which runs anywhere.
    pub const PORTABLE: Self = Self(Instructions::Portable);

    /// All that this processor has, from the slowest to the fastest.
    pub fn supported() -> impl Iterator<Item = Self> {
        let all = [
            (Instructions::Portable, true),
            #[cfg(target_arch = "x86_64")]
            (Instructions::Avx2, is_x86_feature_detected!("avx2")),
            #[cfg(target_arch = "x86_64")]
            (
                Instructions::Avx512,
                is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw"),
            ),
        ];
        all.into_iter().filter_map(|(instructions, found)| found.then_some(Self(instructions)))
    }

    /// The best that this processor has.
    pub fn detect() -> Self {
        Self::supported().last().unwrap_or(Self::PORTABLE)
    }

    /// A name for reports.
    pub fn name(self) -> &'static str {
        match self.0 {
            Instructions::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 => "AVX-512",
        }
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

/// `a·b` as Hopper accumulates it, on the best instructions that this processor has.
///
/// # Panics
/// As [`TensorCore::product`].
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
    TensorCore::Hopper.product(simd, a, b, operand, part)
}

impl TensorCore {
    /// `a·b` as this tensor core accumulates it, on all of rayon's threads.
    ///
    /// # Panics
    /// If `a` has not as many columns as `b` has rows.
    pub fn product(
        self,
        simd: Simd,
        a: ArrayView2<f32>,
        b: ArrayView2<f32>,
        operand: Format,
        part: Part,
    ) -> Array2<f32> {
        assert_eq!(a.ncols(), b.nrows(), "the inner sizes of a product must agree");
        const HOPPER: Adder = TensorCore::Hopper.adder();
        const AMPERE: Adder = TensorCore::Ampere.adder();
        let multiply = match self {
            Self::Hopper => multiply::<{ HOPPER.products }, { HOPPER.kept_bits }>,
            Self::Ampere => multiply::<{ AMPERE.products }, { AMPERE.kept_bits }>,
        };
        let mut result = Array2::zeros((a.nrows(), b.ncols()));
        let panels = b.axis_chunks_iter(Axis(1), LANES).into_par_iter();
        let panels: Vec<Panel<LANES>> =
            panels.map(|columns| Panel::pack(columns, operand)).collect();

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
                for (row, mut tile_row) in tile.rows_mut().into_iter().enumerate() {
                    let tile_row = tile_row.as_slice_mut().expect("the result is row-major");
                    tile_row.copy_from_slice(&sums[row][..tile_row.len()]);
                    if left.in_range[row] && right.in_range == [true; LANES] {
                        continue;
                    }
                    for (lane, sum) in tile_row.iter_mut().enumerate() {
                        if !(left.in_range[row] && right.in_range[lane]) {
                            *sum = self.dot(
                                rows.row(row),
                                b.column(panel_index * LANES + lane),
                                operand,
                            );
                        }
                    }
                }
            }
        });
        result
    }
}

/// One tile of the result: the first `rows` vectors of `left` against each vector of `right`.
fn multiply<const PRODUCTS: usize, const KEPT_BITS: i32>(
    simd: Simd,
    left: &Panel<ROWS>,
    right: &Panel<LANES>,
    rows: usize,
) -> [Lanes; ROWS] {
    let mut sums = [[0.0; LANES]; ROWS];
    for (a, b) in left.blocks.iter().zip(&right.blocks) {
        let sums = &mut sums[..rows];
        match simd.0 {
            Instructions::Portable => portable::accumulate::<PRODUCTS, KEPT_BITS>(a, b, sums),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: only `Simd::supported` makes this value, after it has found AVX2.
            Instructions::Avx2 => unsafe { avx2::accumulate::<PRODUCTS, KEPT_BITS>(a, b, sums) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: likewise, after it has found both parts of AVX-512.
            Instructions::Avx512 => unsafe {
                avx512::accumulate::<PRODUCTS, KEPT_BITS>(a, b, sums)
            },
        }
    }
    sums
}
