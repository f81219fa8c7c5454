//! The Newton-Schulz iteration on one whole matrix.

use ndarray::{Array2, ArrayView2, Zip};

use crate::Format;
use crate::normalise::normalise;
use crate::tensor_core::{Part, Simd, TensorCore};

/// How the polynomial is evaluated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Every step updates X.
    Standard,
    /// Steps work on X·Xᵀ, and X is updated at restarts (Zhang, Amsel, Chen and Dao, 2026).
    Gram,
    /// Gram, if operands are f16 and the long side is at least 1.25 times the short one.
    Auto,
}

/// The numbers that fix an iteration.
#[derive(Clone, Debug)]
pub struct Iteration {
    /// (a, b, c) for each step.
    pub coefficients: Vec<[f64; 3]>,
    /// The Gram method restarts after this many steps, in ascending order.
    pub restarts: Vec<usize>,
    /// How the polynomial is evaluated.
    pub method: Method,
    /// The type of X and of every product.
    pub operand: Format,
    /// The least divisor of the normalisation.
    pub eps: f64,
}

/// [`orthogonalize_on`] Hopper.
pub fn orthogonalize(d: ArrayView2<f32>, iteration: &Iteration) -> Array2<f32> {
    orthogonalize_on(TensorCore::Hopper, d, iteration)
}

/// Rounds `d` to bf16, normalises it and iterates. The result is in the operand type.
pub fn orthogonalize_on(
    tensor_core: TensorCore,
    d: ArrayView2<f32>,
    iteration: &Iteration,
) -> Array2<f32> {
    let products = Products { tensor_core, operand: iteration.operand };
    let d = d.mapv(|d| Format::Bf16.round(d));
    let x = normalise(d.view(), iteration.eps, iteration.operand);
    if x.nrows() > x.ncols() {
        iterate(x.reversed_axes(), iteration, products).reversed_axes()
    } else {
        iterate(x, iteration, products)
    }
}

fn iterate(wide: Array2<f32>, iteration: &Iteration, products: Products) -> Array2<f32> {
    let steps: Vec<[f32; 3]> =
        iteration.coefficients.iter().map(|row| row.map(|value| value as f32)).collect();
    let oblong = 4 * wide.ncols() >= 5 * wide.nrows();
    match iteration.method {
        Method::Gram => gram(wide, &steps, &iteration.restarts, products),
        Method::Auto if oblong && iteration.operand == Format::F16 => {
            gram(wide, &steps, &iteration.restarts, products)
        }
        Method::Standard | Method::Auto => standard(wide, &steps, products),
    }
}

fn standard(mut x: Array2<f32>, steps: &[[f32; 3]], products: Products) -> Array2<f32> {
    for &[a, b, c] in steps {
        let r = products.symmetric(1.0, &x, x.t(), None);
        let z = products.symmetric(c, &r, r.view(), Some((b, &r)));
        x = products.dense(&z, x.view(), Some((a, &x)));
    }
    x
}

fn gram(
    mut x: Array2<f32>,
    steps: &[[f32; 3]],
    restarts: &[usize],
    products: Products,
) -> Array2<f32> {
    let mut start = 0;
    for end in (1..=steps.len()).filter(|end| restarts.contains(end) || *end == steps.len()) {
        let mut r = products.symmetric(1.0, &x, x.t(), None);
        let mut q = Array2::zeros((0, 0));
        for (step, &[a, b, c]) in steps.iter().enumerate().take(end).skip(start) {
            let z = products.symmetric(c, &r, r.view(), Some((b, &r)));
            if step == start {
                q = z.clone();
                q.diag_mut().mapv_inplace(|z| products.operand.round(z + a));
            } else {
                q = products.symmetric(1.0, &q, z.view(), Some((a, &q)));
            }
            if step + 1 < end {
                let t = products.symmetric(1.0, &r, z.view(), Some((a, &r)));
                r = products.symmetric(1.0, &z, t.view(), Some((a, &t)));
            }
        }
        x = products.dense(&q, x.view(), None);
        start = end;
    }
    x
}

/// D = round(alpha·(A·B) + beta·C) in one operand type.
#[derive(Clone, Copy)]
struct Products {
    tensor_core: TensorCore,
    operand: Format,
}

/// beta and C.
type Addend<'a> = Option<(f32, &'a Array2<f32>)>;

impl Products {
    fn dense(self, a: &Array2<f32>, b: ArrayView2<f32>, addend: Addend) -> Array2<f32> {
        self.finish(1.0, self.sums(a, b, Part::Whole), addend)
    }

    /// Elements above the diagonal are copies of those below.
    fn symmetric(
        self,
        alpha: f32,
        a: &Array2<f32>,
        b: ArrayView2<f32>,
        addend: Addend,
    ) -> Array2<f32> {
        let d = self.finish(alpha, self.sums(a, b, Part::Lower), addend);
        Array2::from_shape_fn(d.dim(), |(row, column)| d[[row.max(column), row.min(column)]])
    }

    fn sums(self, a: &Array2<f32>, b: ArrayView2<f32>, part: Part) -> Array2<f32> {
        self.tensor_core.product(Simd::detect(), a.view(), b, self.operand, part)
    }

    fn finish(self, alpha: f32, mut sums: Array2<f32>, addend: Addend) -> Array2<f32> {
        match addend {
            Some((beta, c)) => Zip::from(&mut sums)
                .and(c)
                .for_each(|sum, &c| *sum = self.operand.round(alpha.mul_add(*sum, beta * c))),
            None => sums.mapv_inplace(|sum| self.operand.round(alpha.mul_add(sum, 0.0))),
        }
        sums
    }
}
