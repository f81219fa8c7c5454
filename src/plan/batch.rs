//! The iteration on a batch of equal matrices: its buffers, and its kernels from norm to U.

use super::builder::PlanBuilder;
use super::graph::HALF_BYTES;
use super::matrix::MatrixClass;
use crate::DType;
use crate::op::{
    Arena, Form, FunctionCall, Label, Matrices, Move, Normalise, Norms, Place, Product, SUM_BYTES,
    Slot, Work,
};

pub(super) struct Batch<'a> {
    class: MatrixClass<'a>,
    count: usize,
    /// X, and the buffer that the next X goes to.
    x: [Matrices; 2],
    /// Which of those holds d until it is normalised.
    holds_d: usize,
    own_squares: Vec<Matrices>,
    sums: usize,
    factors: usize,
    /// The byte of the scratch from which on there is room, from the last product to the next batch's first.
    pub spare: usize,
}

impl<'a> Batch<'a> {
    /// Lays the batch's buffers out in the scratch, from this byte on.
    pub fn new(builder: &mut PlanBuilder, class: MatrixClass<'a>, count: usize, at: usize) -> Self {
        let mut cursor = at;
        let x = [(); 2].map(|()| class.reserve_x(&mut cursor, count));
        let own_squares = class.reserve_squares(&mut cursor, count);
        let [sums, factors] = class.reserve_norms(&mut cursor, count);
        builder.need(Arena::Scratch, cursor);
        Self { class, count, x, holds_d: 1, own_squares, sums, factors, spare: cursor }
    }

    /// Lays them out in two regions, from these bytes on. Only the products touch the second.
    pub fn in_regions(
        builder: &mut PlanBuilder,
        class: MatrixClass<'a>,
        count: usize,
        regions: [usize; 2],
    ) -> Self {
        let [mut first, mut second] = regions;
        let x = [&mut first, &mut second].map(|cursor| class.reserve_x(cursor, count));
        let own_squares = class.reserve_squares(&mut second, count);
        let [sums, factors] = class.reserve_norms(&mut first, count);
        builder.need(Arena::Scratch, first.max(second));
        let spare = regions[usize::from(class.ends_in_first_x())];
        Self { class, count, x, holds_d: 0, own_squares, sums, factors, spare }
    }

    /// Where a matrix's d may be put: bf16, with no gaps between rows.
    pub fn direction(&self, index: usize) -> Place {
        let Place { start, columns, .. } = self.x[self.holds_d].matrix(index);
        let slot = Slot::Workspace(Arena::Scratch, DType::Bf16);
        Place { slot, start, columns, stride: columns }
    }

    /// Every [`Self::direction`] as a batch, if that is laid out like X.
    pub fn directions(&self) -> Option<Matrices> {
        let slot = Slot::Workspace(Arena::Scratch, DType::Bf16);
        Some(Matrices { slot, ..self.x[self.holds_d] }).filter(|x| x.stride == x.columns)
    }

    /// Where a matrix's block sums must be put.
    pub fn sums(&self, index: usize) -> usize {
        self.sums + index * self.class.blocks() * SUM_BYTES
    }

    /// Makes X from each matrix's d, read from `source`. [`Normalise`] says what `sources` is.
    pub fn normalise(
        &self,
        builder: &mut PlanBuilder,
        source: impl Fn(usize) -> Place,
        sources: Option<Matrices>,
    ) {
        let count = self.class.rows * self.class.columns;
        let moves =
            (0..self.count).map(|i| Move { source: source(i), target: self.first_x(i), count });
        self.normalise_shards(builder, vec![moves.collect()], sources);
    }

    /// The same for matrices that are in shards. Each list of moves has one shard of each matrix.
    pub fn normalise_shards(
        &self,
        builder: &mut PlanBuilder,
        shards: Vec<Vec<Move>>,
        sources: Option<Matrices>,
    ) {
        let Self { class, count: matrices, sums, factors, .. } = *self;
        let (blocks, eps) = (class.blocks(), class.iteration.eps);
        builder.kernel(Work::Norms(Norms { matrices, blocks, sums, factors, eps }));
        for moves in shards {
            builder.kernel(Work::Normalise(Normalise { moves, factors, sources }));
        }
    }

    pub fn first_x(&self, index: usize) -> Place {
        self.x[0].matrix(index)
    }

    /// Adds the products. U goes to `output` if that is given, and else to [`Self::u`].
    pub fn iterate(&self, builder: &mut PlanBuilder, output: Option<Matrices>) {
        let steps: Vec<[f32; 3]> =
            self.class.iteration.rows().iter().map(|row| row.map(|n| n as f32)).collect();
        let mut products =
            if self.class.is_gram() { self.gram(&steps) } else { self.standard(&steps) };
        if let (Some(last), Some(output)) = (products.last_mut(), output) {
            last.d = output;
        }
        products.into_iter().for_each(|product| builder.kernel(Work::Product(Box::new(product))));
    }

    /// Has the caller's function make [`Self::u`] from each [`Self::direction`].
    pub fn call_function(&self, builder: &mut PlanBuilder) {
        let (Place { slot, stride, .. }, count) = (self.direction(0), self.count);
        let d = Matrices { slot, stride, ..self.x[self.holds_d] };
        builder.kernel(Work::Function(FunctionCall { count, d, u: self.last_x() }));
    }

    fn last_x(&self) -> Matrices {
        self.x[usize::from(!self.class.ends_in_first_x())]
    }

    pub fn u(&self, index: usize) -> Place {
        self.last_x().matrix(index)
    }

    /// For a batch [in regions](Self::in_regions): the byte from which each matrix has room for a pair
    /// of factors that lasts as long as its U.
    pub fn beside_u(&self) -> usize {
        if self.class.ends_in_first_x() {
            self.factors
        } else {
            self.own_squares[0].start * HALF_BYTES
        }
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

    fn standard(&self, steps: &[[f32; 3]]) -> Vec<Product> {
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
        products
    }

    fn gram(&self, steps: &[[f32; 3]]) -> Vec<Product> {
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
        products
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
