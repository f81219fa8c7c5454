//! Runs kernels beside the reference. Each starts from the reference's inputs, so a fault in one does
//! not spread to the verdicts on those after it.

use std::ops::Range;

use ndarray::Array2;
use orthostep_oracle::truth;

use super::exact;
use super::finding::{Accuracy, Element, Finding};
use super::harness::KernelHarness;
use super::outputs::{DiffSummary, OpOutput, Quantity, outputs_of};
use super::readback::Readback;
use super::test_plan::{MATRICES, TestPlan, VECTOR};
use crate::inspect::{Normalise, Place, Plan, Work};
use crate::lab::parity::reference;
use crate::{Error, Result};

/// The kernels that are being checked.
pub(super) struct Candidate<'a> {
    pub harness: KernelHarness<'a>,
    /// A copy of the test plan's operations, in which unit tests plant faults.
    pub plan: Plan,
    /// `Some` if the products run in the resident kernel, which never writes Q = Z + a·I to memory.
    /// It is true if that kernel normalises too.
    pub resident: Option<bool>,
}

impl Candidate<'_> {
    fn run(&mut self, from: &KernelHarness, mut ops: Range<usize>) -> Result<()> {
        // A resident kernel that normalises starts one operation before its products.
        if self.resident == Some(true) && self.plan.ops[ops.start].product().is_some() {
            ops.start -= 1;
        }
        self.harness.copy_from(from)?;
        self.harness.run(Plan { ops: self.plan.ops[ops].into(), ..self.plan.clone() })
    }
}

pub(super) struct Comparator<'a> {
    pub test: &'a TestPlan,
    /// The reference's memory before and after the operations at hand.
    pub before: KernelHarness<'a>,
    pub after: KernelHarness<'a>,
    pub readback: Readback,
    pub inexact: bool,
}

impl Comparator<'_> {
    /// Compares the guards' verdicts on gradients with one extreme element.
    pub fn guard(&mut self, candidate: &mut Candidate) -> Result<Option<Finding>> {
        let shape = self.test.shape;
        let (last, vector_last) =
            (shape.batch * shape.rows * shape.columns - 1, self.test.vector_len - 1);
        for (tensor, element, value) in [
            (MATRICES, 0, 1e30),
            (MATRICES, last, f32::NAN),
            (MATRICES, last / 3, -1.1e30),
            (VECTOR, vector_last / 2, 1.1e18),
            (VECTOR, vector_last, f32::INFINITY),
        ] {
            let expected = self.after.guard_with(tensor, element, value)?;
            let found = candidate.harness.guard_with(tensor, element, value)?;
            if expected != found {
                let [expected, found] = [expected, found]
                    .map(|bad| bad.map_or("none".into(), |tensor| format!("tensor {tensor}")));
                let result = format!(
                    "with {value:e} at element {element} of tensor {tensor}, it refuses {found}, and should refuse {expected}"
                );
                let (stage, elements) = ("guard".into(), Vec::new());
                return Ok(Some(Finding { stage, result, differing: 1, elements, accuracy: None }));
            }
        }
        Ok(None)
    }

    /// Takes the reference through the next group of operations.
    pub fn advance(&mut self, ops: Range<usize>) -> Result<()> {
        self.before.copy_from(&self.after)?;
        self.after.run(self.test.subplan(ops))
    }

    /// Compares the candidate with the reference on the group that was last given to `advance`.
    pub fn group(
        &mut self,
        candidate: &mut Candidate,
        ops: Range<usize>,
    ) -> Result<Option<Finding>> {
        candidate.run(&self.before, ops.clone())?;
        let Some((output, summary)) = self.compare(candidate, ops.end - 1)? else {
            return Ok(None);
        };
        let mut finding = self.describe(ops.end - 1, &output, summary)?;
        if self.test.plan.ops[ops.start].product().is_none() {
            return Ok(Some(finding));
        }
        let accuracy = || self.accuracy(candidate, ops.start - 1, &output, summary);
        let accuracy = self.inexact.then(accuracy).transpose()?;

        // The products may be one launch. To find the first that differs, run ever longer prefixes.
        self.after.copy_from(&self.before)?;
        for op in ops.clone() {
            self.after.run(self.test.subplan(op..op + 1))?;
            candidate.run(&self.before, ops.start..op + 1)?;
            if let Some((output, summary)) = self.compare(candidate, op)? {
                finding = self.describe(op, &output, summary)?;
                self.after.run(self.test.subplan(op + 1..ops.end))?;
                break;
            }
        }
        Ok(Some(Finding { accuracy, ..finding }))
    }

    fn compare(
        &mut self,
        candidate: &Candidate,
        op: usize,
    ) -> Result<Option<(OpOutput, DiffSummary)>> {
        for output in outputs_of(self.test, &self.test.plan.ops[op].work) {
            if (output.quantity != Quantity::Shifted || candidate.resident.is_none())
                && let Some(summary) =
                    output.compare(&self.after, &candidate.harness, &mut self.readback)?
            {
                return Ok(Some((output, summary)));
            }
        }
        Ok(None)
    }

    fn describe(&self, op: usize, output: &OpOutput, summary: DiffSummary) -> Result<Finding> {
        let work = &self.test.plan.ops[op].work;
        let element = |diff| {
            let terms =
                exact::terms(self.test, work, output.quantity, diff, [&self.before, &self.after])?;
            Ok(Element::new(diff, &terms, output.dtype(&self.after)?))
        };
        let stage = match work {
            Work::Product(product) => {
                format!("iteration {}, {}", product.label.0 + 1, product.label.1)
            }
            other => other.name().into(),
        };
        let result = match output.quantity {
            Quantity::State(tensor, role) => format!("the {}", self.test.roles(tensor)[&role]),
            Quantity::Direction => "the direction d".into(),
            Quantity::BlockSums => "the list of block sums".into(),
            Quantity::Factors => "the pair of factors".into(),
            Quantity::Result => "the result".into(),
            Quantity::Shifted => "Q = Z + a·I".into(),
        };
        let elements = vec![element(summary.first)?, element(summary.largest)?];
        Ok(Finding { stage, result, differing: summary.count, elements, accuracy: None })
    }

    fn accuracy(
        &self,
        candidate: &Candidate,
        normalise: usize,
        u: &OpOutput,
        summary: DiffSummary,
    ) -> Result<Accuracy> {
        let Work::Normalise(Normalise { moves, .. }) = &self.test.plan.ops[normalise].work else {
            return Err(Error::Plan("an iteration does not follow its normalisation".into()));
        };
        let ([rows, columns], matrix) = (u.size, summary.largest.matrix);
        let read = |harness: &KernelHarness, place: Place| {
            let values = harness.values(place, rows * columns);
            values.map(|values| Array2::from_shape_fn(u.size, |(i, j)| values[i * columns + j]))
        };
        let iteration = reference::iteration(&self.test.options.iteration);
        let exact =
            truth::orthogonalize(read(&self.before, moves[matrix].source)?.view(), &iteration);
        let results =
            [read(&self.after, u.places[matrix])?, read(&candidate.harness, u.places[matrix])?];
        Ok(Accuracy::new(matrix, &exact, results))
    }
}
