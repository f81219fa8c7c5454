//! One element of an operation's result in f64, from the same inputs.

use half::bf16;

use super::harness::KernelHarness;
use super::outputs::{ElementDiff, Quantity};
use super::test_plan::{CLIP_FACTOR, TestPlan};
use crate::inspect::*;
use crate::{DType, Error, Result};

/// The terms that sum to the element. `before` has the operation's inputs, and `after` the
/// reference's results.
pub(super) fn terms(
    test: &TestPlan,
    work: &Work,
    quantity: Quantity,
    diff: ElementDiff,
    [before, after]: [&KernelHarness; 2],
) -> Result<Vec<f64>> {
    let ElementDiff { matrix, coordinate: [row, column], .. } = diff;
    let (width, len) = (test.shape.columns, test.shape.rows * test.shape.columns);
    let at = |place: Place| {
        let start = place.start + column + row * place.row_len().map_or(width, |_| place.stride);
        before.values(Place::consecutive(place.slot, start), 1).map(|values| values[0])
    };
    let state = |span: &Span, role| at(span.place(role));
    let squares = |harness: &KernelHarness, d: Place| {
        let block = Place { start: d.start + column * BLOCK, ..d };
        Ok(harness.values(block, BLOCK.min(len - column * BLOCK))?.iter().map(|d| d * d).collect())
    };

    Ok(match work {
        Work::Momentum(items) => {
            let item = &items[matrix];
            let scalars: MomentumScalars = test.scalars(item.span.tensor).rule_as();
            if let (Quantity::BlockSums, Some(d)) = (quantity, item.direction) {
                return squares(after, d);
            }
            let [mu, gain] = [scalars.mu, scalars.gain].map(f64::from);
            let taken = gain * state(&item.span, Role::Gradient)?;
            let kept = mu * state(&item.span, item.state)?;
            match quantity {
                Quantity::Direction => vec![mu * kept, mu * taken, taken],
                _ => vec![kept, taken],
            }
        }
        Work::SumSquares(items) => return squares(before, items[matrix].source),
        Work::Norms(norms) => {
            let sum: f64 =
                before.sums(norms.sums + 8 * matrix * norms.blocks, norms.blocks)?.iter().sum();
            vec![if column == 0 { 1.0 } else { 1.0 / sum.sqrt().max(norms.eps) }]
        }
        Work::Normalise(Normalise { moves, factors, .. }) => {
            let scratch = Slot::Workspace(Arena::Scratch, DType::F32);
            let pair = before.values(Place::consecutive(scratch, factors / 4 + 2 * matrix), 2)?;
            vec![bf16::from_f64(at(moves[matrix].source)?).to_f64() * pair.iter().product::<f64>()]
        }
        Work::Copy(moves) => vec![at(moves[matrix].source)?],
        Work::Transpose(items) => {
            before.values(items[matrix].source.skip(column * width + row), 1)?
        }
        Work::Product(product) => {
            let depth = product.shape().depth;
            let line = |operand: Matrices, outer: usize, transposed: bool| {
                let Place { slot, start, stride, .. } = operand.matrix(matrix);
                let down = Place { slot, start: start + outer, columns: 1, stride };
                let across = Place::consecutive(slot, start + outer * stride);
                after.values(if transposed { down } else { across }, depth)
            };
            let [a_transposed, b_transposed] = product.form.transposed();
            let (a, b) =
                (line(product.a, row, a_transposed)?, line(product.b, column, b_transposed)?);
            let mut terms: Vec<f64> =
                a.iter().zip(b).map(|(a, b)| f64::from(product.alpha) * a * b).collect();
            if let Some((beta, c)) = product.c {
                let start = c.matrix(matrix).start + row * c.stride + column;
                terms
                    .push(f64::from(beta) * after.values(Place::consecutive(c.slot, start), 1)?[0]);
            }
            let shift = product.shifted.filter(|_| quantity == Quantity::Shifted && row == column);
            terms.extend(shift.map(|(shift, _)| f64::from(shift)));
            terms
        }
        Work::Update(items) => {
            let (item, scalars) = (&items[matrix], test.scalars(items[matrix].span.tensor));
            let kept = f64::from(scalars.decay) * state(&item.span, Role::Weight)?;
            vec![kept, -scalars.lr * item.scale * at(item.source)?]
        }
        Work::AdamW(items) => {
            let AdamWStep { span, moments } = &items[matrix];
            let scalars = test.scalars(span.tensor);
            let AdamWScalars { gain1, beta2, gain2, correction, eps, .. } = scalars.rule_as();
            let [gain1, beta2, gain2, correction, eps, decay] =
                [gain1, beta2, gain2, correction, eps, scalars.decay].map(f64::from);
            let g = state(span, Role::Gradient)?;
            let m = [(1.0 - gain1) * state(span, moments[0])?, gain1 * g];
            let v = [beta2 * state(span, moments[1])?, gain2 * g * g];
            let rate = scalars.lr / ((v[0] + v[1]).sqrt() / correction + eps);
            match quantity {
                Quantity::State(_, role) if role == moments[0] => m.into(),
                Quantity::State(_, role) if role == moments[1] => v.into(),
                _ => vec![decay * state(span, Role::Weight)?, -rate * m[0], -rate * m[1]],
            }
        }
        Work::QkClip(items) => {
            vec![f64::from(CLIP_FACTOR) * state(&items[matrix].span, Role::Weight)?]
        }
        Work::Reduce(items) => {
            let term = |rank| Ok(at(items[0].term(rank))? / f64::from(items[0].divisor));
            (0..items[0].terms).map(term).collect::<Result<_>>()?
        }
        other => return Err(Error::Plan(format!("{} has no result", other.name()))),
    })
}
