//! The matrix product of `cuda/product.cuh`. Its kernels depend on the card, and are in `product/`.
//! On the CPU its sums come from the oracle's tensor-core model, and nothing else does.

use std::fmt;

use ndarray::Array2;
use orthostep_oracle::Format;
use orthostep_oracle::tensor_core::{Part, Simd};
use rayon::prelude::*;

use super::*;
use crate::{DType, Error};

/// The most batches whose products one launch can have side by side.
pub(crate) const MAX_MIXED: usize = 8;

/// The products that an iteration needs, in the order of `cuda/product.cuh`. S is symmetric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// X·Xᵀ of a wide X.
    Gram,
    /// Xᵀ·X of a tall one.
    GramTall,
    /// S·S'
    Square,
    /// S·X
    Apply,
    /// X·S
    ApplyTall,
}

impl Form {
    pub fn is_symmetric(self) -> bool {
        !matches!(self, Self::Apply | Self::ApplyTall)
    }

    /// For A and for B, whether K runs down the rows in memory instead of along them.
    pub fn transposed(self) -> [bool; 2] {
        [self == Self::GramTall, matches!(self, Self::GramTall | Self::Apply)]
    }
}

/// Matrices that are iterated together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct BatchShape {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
}

impl fmt::Display for BatchShape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}x{}x{}", self.batch, self.rows, self.columns)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ProductShape {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub symmetric: bool,
}

/// The Newton-Schulz step, from 0, and the formula.
pub(crate) type Label = (usize, &'static str);

/// D = round(alpha·(A·B) + beta·C) for each matrix of a batch.
///
/// The products of one batch's iteration are consecutive. A backend may run them as one kernel, and then
/// need not put in memory what only they read. No two matrices of a batch share any bytes.
#[derive(Clone, Debug)]
pub(crate) struct Product {
    pub label: Label,
    pub form: Form,
    pub operand: DType,
    pub batch: usize,
    pub alpha: f32,
    pub a: Matrices,
    pub b: Matrices,
    /// beta and C.
    pub c: Option<(f32, Matrices)>,
    pub d: Matrices,
    /// A shift s, and where round(D + s·I) goes as well.
    pub shifted: Option<(f32, Matrices)>,
}

cuda_struct! {
    pub(crate) struct ProductArguments {
        rows: u32,
        columns: u32,
        depth: u32,
        alpha: f32,
        beta: f32,
        shift: f32,
        /// These five are indices of buffers, or [`Self::NONE`].
        a: u8,
        b: u8,
        c: u8,
        d: u8,
        shifted: u8,
        form: u8,
        /// How many follow each listed tile, in a strip.
        more_tiles: u16,
        /// For one matrix: the earlier products' listed tiles, its own, and where those are.
        tiles_before: u32,
        tiles: u32,
        first_tile: u32,
    }
}

impl ProductArguments {
    pub const NONE: u8 = 0xff;
}

impl Product {
    /// D = A·B
    pub fn new(
        label: Label,
        form: Form,
        operand: DType,
        batch: usize,
        [d, a, b]: [Matrices; 3],
    ) -> Self {
        Self { label, form, operand, batch, alpha: 1.0, a, b, c: None, d, shifted: None }
    }

    pub fn starts_iteration(&self) -> bool {
        self.label.0 == 0 && matches!(self.form, Form::Gram | Form::GramTall)
    }

    /// Of an iteration's first product, the matrices that are iterated.
    pub fn batch_shape(&self) -> BatchShape {
        BatchShape { batch: self.batch, rows: self.a.rows, columns: self.a.columns }
    }

    pub fn shape(&self) -> ProductShape {
        let depth = if self.form.transposed()[0] { self.a.rows } else { self.a.columns };
        let (Matrices { rows, columns, .. }, symmetric) = (self.d, self.form.is_symmetric());
        ProductShape { batch: self.batch, rows, columns, depth, symmetric }
    }

    /// A, B, C, D and the shifted D.
    pub fn operands(&self) -> [Option<Matrices>; 5] {
        let [c, shifted] = [self.c, self.shifted].map(|given| given.map(|(_, matrices)| matrices));
        [Some(self.a), Some(self.b), c, Some(self.d), shifted]
    }

    /// With no tiles. `index` numbers an operand's buffer, given its place in [`Self::operands`].
    pub fn arguments(&self, mut index: impl FnMut(usize, Matrices) -> u8) -> ProductArguments {
        let (operands, ProductShape { rows, columns, depth, .. }) = (self.operands(), self.shape());
        let number = |at: usize| operands[at].map_or(ProductArguments::NONE, |it| index(at, it));
        let [a, b, c, d, shifted] = std::array::from_fn(number);
        let [rows, columns, depth] = [rows, columns, depth].map(|size| size as u32);
        let [beta, shift] = [self.c, self.shifted].map(|given| given.map_or(0.0, |given| given.0));
        let (alpha, form) = (self.alpha, self.form as u8);
        let zeros = bytemuck::Zeroable::zeroed();
        let numbers = ProductArguments { rows, columns, depth, alpha, beta, shift, ..zeros };
        ProductArguments { a, b, c, d, shifted, form, ..numbers }
    }

    fn run_one(&self, host: &dyn Host, index: usize) -> Result<()> {
        let load = |from: Matrices| {
            let values = host.load(from.matrix(index), from.rows * from.columns)?;
            Array2::from_shape_vec((from.rows, from.columns), values)
                .map_err(|error| Error::Plan(error.to_string()))
        };
        let store = |to: Matrices, values: &Array2<f32>| {
            host.store(to.matrix(index), &values.iter().copied().collect::<Vec<_>>())
        };

        let (a, b, symmetric) = (load(self.a)?, load(self.b)?, self.form.is_symmetric());
        let [a_transposed, b_transposed] = self.form.transposed();
        let mut d = host.tensor_core().model().product(
            Simd::detect(),
            if a_transposed { a.t() } else { a.view() },
            if b_transposed { b.view() } else { b.t() },
            if self.operand == DType::F16 { Format::F16 } else { Format::Bf16 },
            if symmetric { Part::Lower } else { Part::Whole },
        );
        match self.c {
            Some((beta, c)) => {
                d.zip_mut_with(&load(c)?, |d, c| *d = self.alpha.mul_add(*d, beta * c))
            }
            None => d.mapv_inplace(|sum| self.alpha.mul_add(sum, 0.0)),
        }
        for row in (0..d.nrows()).filter(|_| symmetric) {
            (0..row).for_each(|column| d[[column, row]] = d[[row, column]]);
        }
        store(self.d, &d)?;

        let Some((shift, shifted)) = self.shifted else { return Ok(()) };
        let mut rounded = load(self.d)?;
        rounded.diag_mut().mapv_inplace(|d| d + shift);
        store(shifted, &rounded)
    }
}

impl Operation for Box<Product> {
    const NAME: &'static str = "product";

    fn accesses(&self, all: &mut Accesses) {
        for (operand, writes) in self.operands().into_iter().zip([READ, READ, READ, WRITE, WRITE]) {
            let Some(operand) = operand else { continue };
            let count = operand.rows * operand.columns;
            (0..self.batch).for_each(|index| all.place(writes, operand.matrix(index), count));
        }
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        (0..self.batch).into_par_iter().try_for_each(|index| self.run_one(host, index))
    }
}
