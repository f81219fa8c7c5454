//! The product. Its sums come from the oracle's tensor-core model, and nothing else does.

use ndarray::Array2;
use orthostep_oracle::Format;
use orthostep_oracle::tensor_core::{self, Part};
use rayon::prelude::*;

use super::kernels::Kernels;
use crate::plan::{Matrices, Product};
use crate::{DType, Error, Result};

impl Kernels<'_> {
    pub fn product(&self, product: &Product) -> Result<()> {
        (0..product.batch).into_par_iter().try_for_each(|index| self.product_of_one(product, index))
    }

    fn product_of_one(&self, product: &Product, index: usize) -> Result<()> {
        let load = |from: Matrices| {
            let values = self.load(from.matrix(index), from.rows * from.columns)?;
            Array2::from_shape_vec((from.rows, from.columns), values)
                .map_err(|error| Error::Plan(error.to_string()))
        };
        let store = |to: Matrices, values: &Array2<f32>| {
            self.store(to.matrix(index), &values.iter().copied().collect::<Vec<_>>())
        };

        let (a, b, symmetric) = (load(product.a)?, load(product.b)?, product.form.is_symmetric());
        let [a_transposed, b_transposed] = product.form.transposed();
        let mut d = tensor_core::product(
            if a_transposed { a.t() } else { a.view() },
            if b_transposed { b.view() } else { b.t() },
            if product.operand == DType::F16 { Format::F16 } else { Format::Bf16 },
            if symmetric { Part::Lower } else { Part::Whole },
        );
        match product.c {
            Some((beta, c)) => {
                d.zip_mut_with(&load(c)?, |d, c| *d = product.alpha.mul_add(*d, beta * c))
            }
            None => d.mapv_inplace(|sum| product.alpha.mul_add(sum, 0.0)),
        }
        for row in (0..d.nrows()).filter(|_| symmetric) {
            (0..row).for_each(|column| d[[column, row]] = d[[row, column]]);
        }
        store(product.d, &d)?;

        let Some((shift, shifted)) = product.shifted else { return Ok(()) };
        let mut rounded = load(product.d)?;
        rounded.diag_mut().mapv_inplace(|d| d + shift);
        store(shifted, &rounded)
    }
}
