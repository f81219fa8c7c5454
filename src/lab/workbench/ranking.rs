//! Ranks iterations on many matrices, by their distance from the polar factor and by their cost.

use itertools::Itertools;
use ndarray::{Array1, Array2};
use orthostep_oracle::truth;
use serde::Serialize;

use super::matrices::{Named, widened};
use crate::inspect::plan_orthogonalize;
use crate::lab::model::forecast::RankForecast;
use crate::{
    Coefficients, DType, Device, Iteration, Method, Orthogonalizer, Result, Settings, Tensor,
};

/// A result has diverged if a singular value passes this. The first steps of the steepest tables
/// reach 2 on purpose.
const DIVERGED: f64 = 2.1;
/// The Gram method is tried with a table's own restarts, with none, with one after the second step,
/// and with one every so many steps.
const RESTART_PERIODS: [usize; 3] = [2, 3, 4];

/// One iteration, and how it has done on the matrices so far.
#[derive(Serialize)]
pub struct Candidate {
    #[serde(skip)]
    iteration: Iteration,
    input: String,
    pub coefficients: Coefficients,
    pub steps: usize,
    pub method: Method,
    pub operand: DType,
    pub restarts: Vec<usize>,
    /// Whether the optimizer runs this one unless it is told otherwise.
    pub default: bool,
    matrices: usize,
    pub gflop: f64,
    /// The mean of ‖U − P‖ / ‖P‖, where P is the polar factor. `None` once one has diverged.
    pub distance: Option<f64>,
    pub diverged: usize,
    /// The matrix that ends furthest, or that diverged first.
    pub worst: String,
    pub worst_distance: Option<f64>,
}

pub struct Ranking {
    pub candidates: Vec<Candidate>,
}

impl Ranking {
    /// Of each table with each number of steps up to its own, on matrices of these sizes. Restarts
    /// that a table has been given are the only ones tried with it.
    pub fn new(input: &str, tables: &[Iteration], sizes: &[[usize; 2]]) -> Self {
        let mut all: Vec<Iteration> = Vec::new();
        for variant in tables.iter().flat_map(|table| variants(table, sizes)) {
            if !all.contains(&variant) {
                all.push(variant);
            }
        }
        let default = spelled_out(Iteration::default(), sizes);
        let candidate = |iteration: Iteration| {
            let Iteration { coefficients, steps, restarts, method, operand, .. } =
                iteration.clone();
            Candidate {
                input: input.into(),
                coefficients,
                steps,
                method,
                operand,
                restarts: restarts.unwrap_or_default(),
                default: iteration == default,
                matrices: 0,
                gflop: 0.0,
                distance: Some(0.0),
                diverged: 0,
                worst: String::new(),
                worst_distance: Some(0.0),
                iteration,
            }
        };
        Self { candidates: all.into_iter().map(candidate).collect() }
    }

    /// The floating-point operations of all candidates on matrices of these sizes.
    pub fn flops(&self, sizes: &[[usize; 2]]) -> f64 {
        let pairs = itertools::iproduct!(sizes.iter().counts(), &self.candidates);
        pairs.map(|((&size, count), it)| count as f64 * flops(&it.iteration, size)).sum()
    }

    /// Runs every candidate on one more matrix, which is first rounded to bf16, as a direction is.
    /// Returns false, and leaves it out, if it is all zeros.
    pub fn add(&mut self, device: &Device, settings: &Settings, named: &Named) -> Result<bool> {
        let (input, (rows, columns)) = (named.upload(device)?, named.matrix.dim());
        let polar = polar_factor(&widened(&input.to_f32()?, rows, columns));
        let size = truth::norm(polar.view());
        if size == 0.0 {
            return Ok(false);
        }
        let output = Tensor::zeros(device, DType::F32, &[rows, columns])?;
        for candidate in &mut self.candidates {
            Orthogonalizer::trusting_kernels(
                device,
                candidate.iteration.clone(),
                settings.clone(),
            )?
            .run(&input, &output)?;
            let found = widened(&output.to_f32()?, rows, columns);
            let distance = truth::norm((&found - &polar).view()) / size;
            let is_sound = distance.is_finite() && largest_singular_value(&found) <= DIVERGED;
            candidate.gflop += flops(&candidate.iteration, [rows, columns]) / 1e9;
            candidate.note(&named.name, is_sound.then_some(distance));
        }
        Ok(true)
    }

    /// From the cheapest to the most expensive, each with whether none as cheap is nearer.
    pub fn by_cost(&self) -> Vec<(&Candidate, bool)> {
        let order = |it: &Candidate| (it.gflop, it.distance.unwrap_or(f64::INFINITY));
        let sorted = self.candidates.iter().sorted_by(|a, b| {
            let [a, b] = [a, b].map(|it| order(it));
            a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1))
        });
        let mut nearest = f64::INFINITY;
        let with_mark = |candidate| {
            let distance = order(candidate).1;
            let is_best = distance < nearest;
            nearest = nearest.min(distance);
            (candidate, is_best)
        };
        sorted.map(with_mark).collect()
    }

    /// The nearest of those that cost no more than the default, or of all if that is not among them.
    pub fn winner(&self) -> Option<&Candidate> {
        let budget =
            self.candidates.iter().find(|it| it.default).map_or(f64::INFINITY, |it| it.gflop);
        self.by_cost()
            .into_iter()
            .rfind(|&(it, is_best)| is_best && it.gflop <= budget)
            .map(|it| it.0)
    }
}

impl Candidate {
    fn note(&mut self, name: &str, distance: Option<f64>) {
        self.matrices += 1;
        self.diverged += usize::from(distance.is_none());
        let mean = |(mean, new): (f64, f64)| mean + (new - mean) / self.matrices as f64;
        self.distance = self.distance.zip(distance).map(mean);
        if self.worst_distance.is_some_and(|worst| distance.is_none_or(|own| own >= worst)) {
            (self.worst, self.worst_distance) = (name.into(), distance);
        }
    }

    /// The flags that choose it in any other command.
    pub fn flags(&self) -> String {
        let Self { coefficients, steps, method, operand, restarts, .. } = self;
        let restarts = match method {
            Method::Standard => String::new(),
            _ => format!(" --restarts {}", restarts.iter().join(",")).trim_end().into(),
        };
        let table = format!("--coefficients '{coefficients}' --ns-steps {steps}");
        format!("{table}{restarts} --method {method} --operand {operand}")
    }
}

fn variants(table: &Iteration, sizes: &[[usize; 2]]) -> Vec<Iteration> {
    let mut all = Vec::new();
    for steps in 1..=table.steps {
        let within =
            |restarts: &[usize]| restarts.iter().copied().filter(|&at| at < steps).collect();
        let periodic =
            RESTART_PERIODS.map(|period| Some((period..steps).step_by(period).collect()));
        let restarts: Vec<Option<Vec<usize>>> = match &table.restarts {
            Some(given) => vec![Some(within(given))],
            None => {
                [None, Some(Vec::new()), Some(within(&[2]))].into_iter().chain(periodic).collect()
            }
        };
        let base = Iteration { steps, restarts: None, ..table.clone() };
        all.extend(restarts.into_iter().map(|restarts| Iteration { restarts, ..base.clone() }));
        let standard = |operand| Iteration { method: Method::Standard, operand, ..base.clone() };
        all.extend([DType::F16, DType::Bf16].map(standard));
    }
    all.into_iter().map(|it| spelled_out(it, sizes)).collect()
}

/// One form for all the iterations that do the same to matrices of these sizes.
fn spelled_out(iteration: Iteration, sizes: &[[usize; 2]]) -> Iteration {
    if !sizes.iter().any(|&[rows, columns]| iteration.uses_gram(rows, columns)) {
        return Iteration { method: Method::Standard, restarts: None, ..iteration };
    }
    let restarts = iteration.segments()[1..].iter().map(|segment| segment.start).collect();
    Iteration { restarts: Some(restarts), ..iteration }
}

fn flops(iteration: &Iteration, [rows, columns]: [usize; 2]) -> f64 {
    let plan = plan_orthogonalize([1, rows, columns], iteration, &Settings::default(), [false; 2]);
    RankForecast::of(&plan).flops
}

/// The matrix with each singular value made 1, in f64. One below 1e-9 of the norm gets only part of the way.
fn polar_factor(matrix: &Array2<f64>) -> Array2<f64> {
    // Keller Jordan's row more than triples a small value, and keeps all below 1.21. The last row
    // triples the number of correct digits.
    let rows = [[3.4445, -4.775, 2.0315]; 17].into_iter().chain([[1.875, -1.25, 0.375]; 4]);
    rows.fold(truth::normalise(matrix.view(), 0.0), |x, row| truth::step(x.view(), row))
}

/// By the power method, which comes near it from below.
fn largest_singular_value(matrix: &Array2<f64>) -> f64 {
    let (mut vector, mut found) =
        (Array1::from_shape_fn(matrix.ncols(), |i| (i as f64).cos()), 0.0);
    for _ in 0..12 {
        let image = matrix.dot(&vector) / truth::norm(vector.view()).max(f64::MIN_POSITIVE);
        found = truth::norm(image.view());
        vector.fill(0.0);
        matrix.rows().into_iter().zip(&image).for_each(|(row, &it)| vector.scaled_add(it, &row));
    }
    found
}
