//! The iteration on a batch of equal matrices: its buffers, and its kernels from norm to U.

use super::builder::PlanBuilder;
use super::graph::{HALF_BYTES, reserve};
use crate::op::{
    Arena, BLOCK, Form, Label, Matrices, Move, Normalise, Norms, Place, Product, SUM_BYTES, Slot,
    Work,
};
use crate::{DType, Iteration};

/// What matrices must share to be iterated in one launch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct MatrixClass<'a> {
    pub rows: usize,
    pub columns: usize,
    pub iteration: &'a Iteration,
}

impl MatrixClass<'_> {
    fn short(&self) -> usize {
        self.rows.min(self.columns)
    }

    fn is_gram(&self) -> bool {
        self.iteration.uses_gram(self.rows, self.columns)
    }

    /// R and Z, and for the Gram method Q and T too.
    fn squares(&self) -> usize {
        if self.is_gram() { 4 } else { 2 }
    }

    fn x_len(&self) -> usize {
        self.rows * padded(self.columns)
    }

    fn square_len(&self) -> usize {
        self.short() * padded(self.short())
    }

    /// The next X's buffer is idle until the product that fills it, which reads one square only. So
    /// the others live there, as many as fit, and these are the rest.
    fn own_squares(&self) -> usize {
        self.squares().saturating_sub(self.x_len() / self.square_len()).max(1)
    }

    /// What one matrix adds to a batch's buffers.
    pub fn bytes(&self) -> usize {
        let halves = 2 * self.x_len() + self.own_squares() * self.square_len();
        halves * HALF_BYTES + (self.blocks() + 1) * SUM_BYTES
    }

    fn blocks(&self) -> usize {
        (self.rows * self.columns).div_ceil(BLOCK)
    }

    /// Floating-point operations in one matrix's products, counting half of a symmetric one.
    pub fn cost(&self) -> u128 {
        let (short, long) = (self.short() as u128, self.rows.max(self.columns) as u128);
        let steps = self.iteration.steps as u128;
        let (oblong, square) = if self.is_gram() {
            let segments = self.iteration.segments().len() as u128;
            (3 * segments, 4 * steps - 3 * segments)
        } else {
            (3 * steps, steps)
        };
        short * short * (oblong * long + square * short)
    }

    /// The most in a batch, each of which may be padded to its alignment.
    pub fn buffers(&self) -> usize {
        self.squares() + 5
    }
}

/// A row's stride. The copy engine needs 16 bytes; long rows are worth aligning to its 128.
fn padded(columns: usize) -> usize {
    columns.next_multiple_of(if columns > 512 { 64 } else { 8 })
}

pub(super) struct Batch<'a> {
    class: MatrixClass<'a>,
    count: usize,
    /// X, and the buffer that the next X goes to. Until the first product, that one holds d.
    x: [Matrices; 2],
    own_squares: Vec<Matrices>,
    sums: usize,
    factors: usize,
}

impl<'a> Batch<'a> {
    /// Lays the batch's buffers out in the scratch, from this byte on.
    pub fn new(builder: &mut PlanBuilder, class: MatrixClass<'a>, count: usize, at: usize) -> Self {
        let mut cursor = at;
        let mut matrices = |rows: usize, columns: usize| {
            let (slot, stride) =
                (Slot::Workspace(Arena::Scratch, class.iteration.operand), padded(columns));
            let start = reserve(&mut cursor, count * rows * stride * HALF_BYTES) / HALF_BYTES;
            Matrices::packed(slot, start, rows, columns, stride)
        };
        let x = [(); 2].map(|()| matrices(class.rows, class.columns));
        let own_squares =
            (0..class.own_squares()).map(|_| matrices(class.short(), class.short())).collect();
        let sums = reserve(&mut cursor, count * class.blocks() * SUM_BYTES);
        let factors = reserve(&mut cursor, count * SUM_BYTES);
        builder.need(Arena::Scratch, cursor);
        Self { class, count, x, own_squares, sums, factors }
    }

    /// Where a matrix's d may be put: bf16, with no gaps between rows.
    pub fn direction(&self, index: usize) -> Place {
        let Place { start, columns, .. } = self.x[1].matrix(index);
        let slot = Slot::Workspace(Arena::Scratch, DType::Bf16);
        Place { slot, start, columns, stride: columns }
    }

    /// Every [`Self::direction`] as a batch, if that is laid out like X.
    pub fn directions(&self) -> Option<Matrices> {
        let slot = Slot::Workspace(Arena::Scratch, DType::Bf16);
        Some(Matrices { slot, ..self.x[1] }).filter(|x| x.stride == x.columns)
    }

    /// Where a matrix's block sums must be put.
    pub fn sums(&self, index: usize) -> usize {
        self.sums + index * self.class.blocks() * SUM_BYTES
    }

    /// Normalises each matrix's d, read from `source`, and iterates. Returns where U is, which is
    /// `output` if that is given. [`Normalise`] says what `sources` is.
    pub fn iterate(
        &self,
        builder: &mut PlanBuilder,
        source: impl Fn(usize) -> Place,
        sources: Option<Matrices>,
        output: Option<Matrices>,
    ) -> Matrices {
        let Self { class, count: matrices, sums, factors, .. } = *self;
        let (blocks, eps, count) =
            (class.blocks(), class.iteration.eps, class.rows * class.columns);
        builder.kernel(Work::Norms(Norms { matrices, blocks, sums, factors, eps }));
        let moves =
            (0..matrices).map(|i| Move { source: source(i), target: self.x[0].matrix(i), count });
        builder.kernel(Work::Normalise(Normalise { moves: moves.collect(), factors, sources }));

        let steps: Vec<[f32; 3]> =
            class.iteration.rows().iter().map(|row| row.map(|n| n as f32)).collect();
        let (mut products, mut u) =
            if class.is_gram() { self.gram(&steps) } else { self.standard(&steps) };
        if let (Some(last), Some(output)) = (products.last_mut(), output) {
            (last.d, u) = (output, output);
        }
        products.into_iter().for_each(|product| builder.kernel(Work::Product(Box::new(product))));
        u
    }

    /// The square buffers for the products that lead to `next_x`. The first is never inside it.
    fn squares<const N: usize>(&self, next_x: Matrices) -> [Matrices; N] {
        std::array::from_fn(|index| match index.checked_sub(self.own_squares.len()) {
            None => self.own_squares[index],
            Some(guest) => {
                let start = next_x.start + guest * self.class.square_len();
                Matrices { start, batch_stride: next_x.batch_stride, ..self.own_squares[0] }
            }
        })
    }

    fn standard(&self, steps: &[[f32; 3]]) -> (Vec<Product>, Matrices) {
        let [mut x, mut next_x] = self.x;
        let mut products = Vec::new();
        for (step, &[a, b, c]) in steps.iter().enumerate() {
            let [z, r] = self.squares(next_x);
            let polynomial = self.product((step, "Z = c·(R·R) + b·R"), Form::Square, z, r, r);
            products.push(self.gram_matrix(step, r, x));
            products.push(Product { alpha: c, c: Some((b, r)), ..polynomial });
            let next = self.apply((step, "X = Z·X + a·X"), next_x, z, x);
            products.push(Product { c: Some((a, x)), ..next });
            (x, next_x) = (next_x, x);
        }
        (products, x)
    }

    fn gram(&self, steps: &[[f32; 3]]) -> (Vec<Product>, Matrices) {
        let [mut x, mut next_x] = self.x;
        let mut products = Vec::new();
        for segment in self.class.iteration.segments() {
            // Q and T trade places at each step after the first, and Q must end in the first square.
            let [mut q, mut t, r, z] = self.squares(next_x);
            if segment.len() % 2 == 0 {
                (q, t) = (t, q);
            }
            products.push(self.gram_matrix(segment.start, r, x));
            for step in segment.clone() {
                let [a, b, c] = steps[step];
                let square = |formula, d, [left, right]: [Matrices; 2], addend| Product {
                    c: Some(addend),
                    ..self.product((step, formula), Form::Square, d, left, right)
                };
                let shifted = (step == segment.start).then_some((a, q));
                let polynomial = square("Z = c·(R·R) + b·R", z, [r, r], (b, r));
                products.push(Product { alpha: c, shifted, ..polynomial });
                if step > segment.start {
                    products.push(square("Q = Q·Z + a·Q", t, [q, z], (a, q)));
                    (q, t) = (t, q);
                }
                if step + 1 < segment.end {
                    products.push(square("T = R·Z + a·R", t, [r, z], (a, r)));
                    products.push(square("R = Z·T + a·T", r, [z, t], (a, t)));
                }
            }
            products.push(self.apply((segment.end - 1, "X = Q·X"), next_x, q, x));
            (x, next_x) = (next_x, x);
        }
        (products, x)
    }

    /// A tall X stays as it lies, and the kernel reads it as its transpose.
    fn gram_matrix(&self, step: usize, r: Matrices, x: Matrices) -> Product {
        let form = if x.rows > x.columns { Form::GramTall } else { Form::Gram };
        self.product((step, "R = X·Xᵀ"), form, r, x, x)
    }

    /// D = S·X, which for a tall X is X·S.
    fn apply(&self, label: Label, d: Matrices, s: Matrices, x: Matrices) -> Product {
        let (form, a, b) =
            if x.rows > x.columns { (Form::ApplyTall, x, s) } else { (Form::Apply, s, x) };
        self.product(label, form, d, a, b)
    }

    fn product(&self, label: Label, form: Form, d: Matrices, a: Matrices, b: Matrices) -> Product {
        Product::new(label, form, self.class.iteration.operand, self.count, [d, a, b])
    }
}
