//! What a kernel check runs: a real step on one batch of matrices, and the kernels that only several ranks or splits need.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::inspect::*;
use crate::lab::model::{Array, h100};
use crate::{DType, Iteration, Options, Result, Route, Settings, Sharding};

/// The indices of the two tensors.
pub(super) const MATRICES: usize = 0;
pub(super) const VECTOR: usize = 1;
/// The vector has as many elements as the matrices, up to this, which is well past L2.
const MAX_VECTOR: usize = 1 << 25;
const TERMS: usize = 4;
pub(super) const CLIP_FACTOR: f32 = 0.7;

pub(super) struct TestPlan {
    pub shape: BatchShape,
    pub vector_len: usize,
    pub plan: Plan,
    pub options: Options,
    pub tensors: [TensorSpec; 2],
}

impl TestPlan {
    pub fn new(shape: BatchShape, iteration: &Iteration) -> Result<Self> {
        let BatchShape { batch, rows, columns } = shape;
        let vector_len = (batch * rows * columns).min(MAX_VECTOR).next_multiple_of(4 * TERMS);
        // At this rate an update is as large as its weight, so a fault in it cannot hide.
        let options = Options { lr: 0.1, iteration: iteration.clone(), ..Options::default() };
        let whole = Sharding::replicated(1)?;
        let spec = |name, shape: &[usize], route| {
            TensorSpec::new(name, shape, DType::F32, route, whole.clone(), &options)
        };
        let matrices = spec("matrices", &[batch, rows, columns], Route::Stack);
        let tensors = [matrices, spec("vector", &[vector_len], Route::AdamW)];
        let (clip, present) = (&[HeadRows::first(VECTOR, 0..vector_len)], &[true; 2]);
        let settings = &Settings { workspace_bytes: usize::MAX / 2, ..Settings::default() };
        // Taken as irregular, the matrices stay one batch, whose kernels run one after another.
        let irregular = &[MATRICES];
        let request =
            Request { tensors: &tensors, present, irregular, clip, settings, world_size: 1 };
        let mut plan = Schedule::new(request)?.plan(0);

        let of = |tensor, role, start| Place::consecutive(Slot::Tensor(tensor, role), start);
        let count = rows * columns;
        let mut more = Vec::new();
        for op in &plan.ops {
            match &op.work {
                Work::Momentum(items) => {
                    let places = items.iter().filter_map(|item| item.direction.zip(item.sums));
                    let (targets, sums): (Vec<_>, Vec<_>) = places.unzip();
                    let sum = |(&source, sums)| SumSquares { source, count, sums };
                    let sums = targets.iter().zip(sums).map(sum);
                    let sources = (0..).map(|index| of(MATRICES, Role::Gradient, index * count));
                    let copy = |(source, &target)| Move { source, target, count };
                    let moves = sources.zip(&targets).map(copy);
                    more.extend([Work::Copy(moves.collect()), Work::SumSquares(sums.collect())]);
                }
                Work::Normalise(Normalise { moves, .. }) => {
                    let turn = |&Move { source, target, .. }: &Move| {
                        let target = Place::consecutive(source.slot, target.start);
                        Transpose { source, target, size: [rows, columns] }
                    };
                    more.push(Work::Transpose(moves.iter().map(turn).collect()));
                }
                Work::AdamW(items) => {
                    let [source, target] =
                        [Role::Gradient, items[0].moments[0]].map(|it| of(VECTOR, it, 0));
                    let (stride, count, terms) = (vector_len / TERMS, vector_len / TERMS, TERMS);
                    let reduce = Reduce { source, stride, terms, divisor: 3.0, target, count };
                    more.push(Work::Reduce(vec![reduce]));
                }
                _ => {}
            }
        }
        plan.ops.extend(more.into_iter().map(Op::new));
        Ok(Self { shape, vector_len, plan, options, tensors })
    }

    /// Those of a third step.
    pub fn scalars(&self, tensor: usize) -> StepScalars {
        (self.tensors[tensor].rule.scalars)(&self.options, 3)
    }

    /// A tensor's buffers, each with its name.
    pub fn roles(&self, tensor: usize) -> BTreeMap<Role, &'static str> {
        let state = self.tensors[tensor].state.iter().map(|(buffer, _)| (buffer.role, buffer.name));
        [(Role::Weight, "weight"), (Role::Gradient, "gradient")].into_iter().chain(state).collect()
    }

    /// What a buffer holds at the start. It is made on demand.
    pub fn buffer(&self, tensor: usize, role: Role) -> Array {
        let seed = (tensor * Role::COUNT + role.index()) as u64;
        let len = self.tensors[tensor].shape.iter().product();
        let deviation = if role == Role::Weight { 0.02 } else { 1.0 };
        let mut noise = Array::noise(DType::F32, &[len], seed, deviation);
        // AdamW takes the square root of its second moment.
        let is_rooted =
            |op: &Op| matches!(&op.work, Work::AdamW(items) if items[0].moments[1] == role);
        if tensor == VECTOR && self.plan.ops.iter().any(is_rooted) {
            noise.bytes.iter_mut().skip(3).step_by(4).for_each(|byte| *byte &= 0x7f);
        }
        noise
    }

    /// Each elementwise operation alone, and the products together.
    pub fn groups(&self) -> Vec<Range<usize>> {
        let groups = self.plan.ops.chunk_by(|a, b| a.product().is_some() && b.product().is_some());
        let ends = groups.scan(0, |at, ops| Some(std::mem::replace(at, *at + ops.len())..*at));
        ends.collect()
    }

    pub fn subplan(&self, ops: Range<usize>) -> Plan {
        Plan { ops: self.plan.ops[ops].into(), ..self.plan.clone() }
    }

    /// What a kernel must move or multiply, at an H100's rates. `None` for one with next to nothing to do.
    pub fn floor_ms(&self, kernel: &str) -> Option<f64> {
        let BatchShape { batch, rows, columns } = self.shape;
        let (matrices, vector) = (batch * rows * columns, self.vector_len);
        let bytes = match kernel {
            "guard" => 4 * (matrices + vector),
            "momentum" => 14 * matrices,
            "sum_squares" => 2 * matrices,
            "normalise" | "transpose" => 4 * matrices,
            "copy" => 6 * matrices,
            "update" => 10 * matrices,
            "adamw" => 28 * vector,
            "qk_clip" => 8 * vector,
            "reduce" => 5 * vector,
            "norms" => return None,
            _ => return Some(h100::floor_ms(&[[batch, rows, columns]], 4.0)),
        };
        Some(1e3 * bytes as f64 / h100::BYTES_A_SECOND)
    }
}
