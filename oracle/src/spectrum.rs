//! Singular values, as the roots of the eigenvalues of X·Xᵀ in f64.

use ndarray::parallel::prelude::*;
use ndarray::{Array1, Array2, ArrayView2, s};

use crate::truth::{norm, product};

/// Largest first. Those below about 1e-7 of the largest are noise. `None` if X is not finite.
pub fn singular_values(x: ArrayView2<f64>) -> Option<Vec<f64>> {
    let size = Some(norm(x).max(f64::MIN_POSITIVE)).filter(|_| x.iter().all(|x| x.is_finite()))?;
    let wide = &if x.nrows() > x.ncols() { x.t() } else { x.view() } / size;
    let rows = tridiagonal(product(wide.view(), wide.t()));
    // Every eigenvalue is now from 0 to 1. Each is found by halving that range.
    let eigenvalue = |index: usize| {
        let halve = |(low, high): (f64, f64), _| match low.midpoint(high) {
            middle if count_below(&rows, middle) > index => (low, middle),
            middle => (middle, high),
        };
        (0..56).fold((0.0, 2.0), halve).0
    };
    let indices: Vec<usize> = (0..rows.len()).rev().collect();
    Some(indices.into_par_iter().map(|index| size * eigenvalue(index).sqrt()).collect())
}

/// Householder's reduction of a symmetric matrix. Gives each row's diagonal element, and the square
/// of the one before that.
fn tridiagonal(mut a: Array2<f64>) -> Vec<(f64, f64)> {
    let (mut rows, mut before) = (Vec::new(), 0.0);
    for k in 0..a.nrows() {
        rows.push((a[[k, k]], before));
        let mut v: Array1<f64> = a.slice(s![k, k + 1..]).to_owned();
        before = v.dot(&v);
        if before < 1e-60 {
            continue;
        }
        v[0] += before.sqrt().copysign(v[0]);
        v /= norm(v.view());
        let mut rest = a.slice_mut(s![k + 1.., k + 1..]);
        let mut w = rest.dot(&v);
        let along = w.dot(&v);
        w.scaled_add(-along, &v);
        for (index, mut row) in rest.rows_mut().into_iter().enumerate() {
            row.scaled_add(-2.0 * v[index], &w);
            row.scaled_add(-2.0 * w[index], &v);
        }
    }
    rows
}

/// The number of eigenvalues below a bound, by the signs of Sturm's sequence.
fn count_below(rows: &[(f64, f64)], bound: f64) -> usize {
    let pivots = rows.iter().scan(1.0, |pivot: &mut f64, (diagonal, before)| {
        *pivot =
            Some(diagonal - bound - before / *pivot).filter(|&next| next != 0.0).unwrap_or(1e-300);
        Some(*pivot)
    });
    pivots.filter(|&pivot| pivot < 0.0).count()
}

#[test]
fn a_known_spectrum_is_found() {
    // A matrix of 1 and -1 beside it has singular values 2·sin(πk / 2n), for k below n.
    let n = 40;
    let steps =
        Array2::from_shape_fn((n, n - 1), |(i, j)| f64::from(i == j) - f64::from(i == j + 1));
    let v = Array2::from_shape_fn((n - 1, 1), |(i, _)| (i as f64).sin());
    let reflected = &steps - 2.0 / norm(v.view()).powi(2) * steps.dot(&v).dot(&v.t());
    for (k, found) in (1..n).rev().zip(singular_values(reflected.view()).unwrap()) {
        approx::assert_abs_diff_eq!(
            found,
            2.0 * (std::f64::consts::FRAC_PI_2 * k as f64 / n as f64).sin(),
            epsilon = 1e-12
        );
    }
    assert_eq!(singular_values(Array2::zeros((2, 3)).view()), Some(vec![0.0; 2]));
    assert_eq!(singular_values(Array2::from_elem((2, 3), f64::NAN).view()), None);
}
