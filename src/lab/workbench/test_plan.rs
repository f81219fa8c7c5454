//! What a kernel check runs: a real step on one batch of matrices, and the kernels that only several ranks need.

use std::ops::Range;

use crate::inspect::{
    BatchShape, HeadRows, Move, Op, Place, Plan, Reduce, Request, Role, Schedule, Slot,
    StepScalars, SumSquares, TensorSpec, Work,
};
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
        let spec = |name, shape: &[usize], route| {
            Sharding::replicated(1)
                .map(|whole| TensorSpec::new(name, shape, DType::F32, route, whole, &options))
        };
        let tensors = [
            spec("matrices", &[batch, rows, columns], Route::Stack)?,
            spec("vector", &[vector_len], Route::AdamW)?,
        ];
        let (clip, settings) = (
            &[HeadRows::first(VECTOR, 0..vector_len)],
            &Settings { workspace_bytes: usize::MAX / 2, ..Settings::default() },
        );
        let mut plan = Schedule::new(Request {
            tensors: &tensors,
            present: &[true; 2],
            clip,
            settings,
            world_size: 1,
        })?
        .plan(0);

        let of = |tensor, role, start| Place::consecutive(Slot::Tensor(tensor, role), start);
        let count = rows * columns;
        let mut more = Vec::new();
        for op in &plan.ops {
            match &op.work {
                Work::Momentum(items) => {
                    let places = items.iter().filter_map(|item| item.direction.zip(item.sums));
                    let sums =
                        places.clone().map(|(source, sums)| SumSquares { source, count, sums });
                    let moves = places.zip(0..).map(|((target, _), index)| Move {
                        source: of(MATRICES, Role::Gradient, index * count),
                        target,
                        count,
                    });
                    more.extend([Work::Copy(moves.collect()), Work::SumSquares(sums.collect())]);
                }
                Work::AdamW(items) => {
                    let (source, target, count) = (
                        of(VECTOR, Role::Gradient, 0),
                        of(VECTOR, items[0].moments[0], 0),
                        vector_len / TERMS,
                    );
                    more.push(Work::Reduce(vec![Reduce {
                        source,
                        stride: count,
                        terms: TERMS,
                        divisor: 3.0,
                        target,
                        count,
                    }]));
                }
                _ => {}
            }
        }
        plan.ops.extend(more.into_iter().map(|work| Op { work, waits: Vec::new() }));
        Ok(Self { shape, vector_len, plan, options, tensors })
    }

    /// Those of a third step.
    pub fn scalars(&self, tensor: usize) -> StepScalars {
        (self.tensors[tensor].rule.scalars)(&self.options, 3)
    }

    /// A tensor's buffers, each with its name.
    pub fn roles(&self, tensor: usize) -> impl Iterator<Item = (Role, &'static str)> {
        let state = self.tensors[tensor].state.iter().map(|(buffer, _)| (buffer.role, buffer.name));
        [(Role::Weight, "weight"), (Role::Gradient, "gradient")].into_iter().chain(state)
    }

    /// What a buffer holds at the start. It is made on demand.
    pub fn buffer(&self, tensor: usize, role: Role) -> Array {
        let (len, seed) = (
            self.tensors[tensor].shape.iter().product(),
            Slot::Tensor(tensor, role).index() - Slot::WORKSPACE_COUNT,
        );
        let mut noise = Array::noise(
            DType::F32,
            &[len],
            seed as u64,
            if role == Role::Weight { 0.02 } else { 1.0 },
        );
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
        groups
            .scan(0, |start, ops| Some(std::mem::replace(start, *start + ops.len())..*start))
            .collect()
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
            "normalise" => 4 * matrices,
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
