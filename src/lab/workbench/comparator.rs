//! Runs kernels beside the reference. Each starts from the reference's inputs, so a fault in one does
//! not spread to the verdicts on those after it.

use std::ops::Range;

use ndarray::Array2;
use orthostep_oracle::truth;

use super::course::{Course, MATRICES, VECTOR};
use super::desk::Desk;
use super::exact;
use super::finding::{Accuracy, Element, Finding};
use super::results::{Quantity, Spread, Written, written_by};
use crate::lab::mirror::Mirrors;
use crate::lab::reference;
use crate::plan::{Place, Plan, Work};
use crate::{Error, Result};

/// Kernels under trial.
pub(super) struct Candidate<'a> {
    pub desk: Desk<'a>,
    /// The course's plan, unless a test has planted a fault in it.
    pub plan: Plan,
    /// Whether its products are one kernel that keeps the shifted results to itself, and whether that
    /// kernel normalises too.
    pub resident: Option<bool>,
}

impl Candidate<'_> {
    fn run(&mut self, from: &Desk, mut ops: Range<usize>) -> Result<()> {
        ops.start -= usize::from(
            self.resident == Some(true) && self.plan.ops[ops.start].product().is_some(),
        );
        self.desk.copy_from(from)?;
        self.desk.run(Plan { ops: self.plan.ops[ops].into(), ..self.plan.clone() })
    }
}

pub(super) struct Judge<'a> {
    pub course: &'a Course,
    /// The reference's memory before and after the operations at hand.
    pub before: Desk<'a>,
    pub after: Desk<'a>,
    pub mirrors: Mirrors,
    pub inexact: bool,
}

impl Judge<'_> {
    pub fn guard(&mut self, candidate: &mut Candidate) -> Result<Option<Finding>> {
        let shape = self.course.shape;
        let (last, vector_last) =
            (shape.batch * shape.rows * shape.columns - 1, self.course.vector_len - 1);
        for (tensor, element, value) in [
            (MATRICES, 0, 1e30),
            (MATRICES, last, f32::NAN),
            (MATRICES, last / 3, -1.1e30),
            (VECTOR, vector_last / 2, 1.1e18),
            (VECTOR, vector_last, f32::INFINITY),
        ] {
            let expected = self.after.guard_with(tensor, element, value)?;
            let found = candidate.desk.guard_with(tensor, element, value)?;
            if expected != found {
                let [expected, found] = [expected, found]
                    .map(|bad| bad.map_or("none".into(), |tensor| format!("tensor {tensor}")));
                let result = format!(
                    "with {value:e} at element {element} of tensor {tensor}, it refuses {found}, and should refuse {expected}"
                );
                return Ok(Some(Finding {
                    stage: "guard".into(),
                    result,
                    differing: 1,
                    elements: Vec::new(),
                    accuracy: None,
                }));
            }
        }
        Ok(None)
    }

    /// Takes the reference through the next group of operations.
    pub fn advance(&mut self, ops: Range<usize>) -> Result<()> {
        self.before.copy_from(&self.after)?;
        self.after.run(self.course.part(ops))
    }

    /// Of the group that was advanced through last.
    pub fn group(
        &mut self,
        candidate: &mut Candidate,
        ops: Range<usize>,
    ) -> Result<Option<Finding>> {
        candidate.run(&self.before, ops.clone())?;
        let Some((written, spread)) = self.compare(candidate, ops.end - 1)? else {
            return Ok(None);
        };
        let mut finding = self.describe(ops.end - 1, &written, spread)?;
        if self.course.plan.ops[ops.start].product().is_none() {
            return Ok(Some(finding));
        }
        let accuracy = self
            .inexact
            .then(|| self.accuracy(candidate, ops.start - 1, &written, spread))
            .transpose()?;

        // The products may be one launch, so each is looked at as the last of a shorter one.
        self.after.copy_from(&self.before)?;
        for op in ops.clone() {
            self.after.run(self.course.part(op..op + 1))?;
            candidate.run(&self.before, ops.start..op + 1)?;
            if let Some((written, spread)) = self.compare(candidate, op)? {
                finding = self.describe(op, &written, spread)?;
                self.after.run(self.course.part(op + 1..ops.end))?;
                break;
            }
        }
        Ok(Some(Finding { accuracy, ..finding }))
    }

    fn compare(&mut self, candidate: &Candidate, op: usize) -> Result<Option<(Written, Spread)>> {
        for written in written_by(self.course, &self.course.plan.ops[op].work) {
            if (written.quantity != Quantity::Shifted || candidate.resident.is_none())
                && let Some(spread) =
                    written.compare(&self.after, &candidate.desk, &mut self.mirrors)?
            {
                return Ok(Some((written, spread)));
            }
        }
        Ok(None)
    }

    fn describe(&self, op: usize, written: &Written, spread: Spread) -> Result<Finding> {
        let work = &self.course.plan.ops[op].work;
        let element = |spot| {
            let terms = exact::terms(
                self.course,
                work,
                written.quantity,
                spot,
                [&self.before, &self.after],
            )?;
            Ok(Element::new(spot, &terms, written.dtype(&self.after)?))
        };
        let stage = match work {
            Work::Product(product) => {
                format!("iteration {}, {}", product.label.0 + 1, product.label.1)
            }
            other => other.name().into(),
        };
        let result = match written.quantity {
            Quantity::State(role) => format!("the {role:?}").to_lowercase(),
            Quantity::Direction => "the direction d".into(),
            Quantity::BlockSums => "the list of block sums".into(),
            Quantity::Factors => "the pair of factors".into(),
            Quantity::Result => "the result".into(),
            Quantity::Shifted => "Q = Z + a·I".into(),
        };
        let elements = vec![element(spread.first)?, element(spread.largest)?];
        Ok(Finding { stage, result, differing: spread.count, elements, accuracy: None })
    }

    fn accuracy(
        &self,
        candidate: &Candidate,
        normalise: usize,
        u: &Written,
        spread: Spread,
    ) -> Result<Accuracy> {
        let Work::Normalise { moves, .. } = &self.course.plan.ops[normalise].work else {
            return Err(Error::Plan("an iteration does not follow its normalisation".into()));
        };
        let ([rows, columns], matrix) = (u.size, spread.largest.matrix);
        let read = |desk: &Desk, place: Place| {
            desk.values(place, rows * columns).map(|values| {
                Array2::from_shape_fn((rows, columns), |(i, j)| values[i * columns + j])
            })
        };
        let iteration = reference::iteration(&self.course.options.iteration);
        let exact =
            truth::orthogonalize(read(&self.before, moves[matrix].source)?.view(), &iteration);
        let results =
            [read(&self.after, u.places[matrix])?, read(&candidate.desk, u.places[matrix])?];
        Ok(Accuracy::new(matrix, &exact, results))
    }
}
