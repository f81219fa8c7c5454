//! A rough forecast of the time and memory that a sweep takes.

use super::cases::{Case, Sweep};
use crate::Result;
use crate::lab::bench::oracle_rate;
use crate::lab::model::forecast::{self, Setup};

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// Floating-point operations in the products that the host computes.
    pub flops: f64,
    /// The elements that ranks generate, move and compare.
    pub elements: f64,
    pub host_bytes: usize,
}

impl Cost {
    /// The time on this machine, from a quick measurement of the oracle's product.
    pub fn seconds_here(&self) -> f64 {
        const SECONDS_AN_ELEMENT: f64 = 10e-9;
        self.flops / (2.0 * oracle_rate::quick_rate()) + self.elements * SECONDS_AN_ELEMENT
    }
}

impl Sweep {
    pub fn cost(&self, cases: &[Case], on_cpu: bool) -> Result<Cost> {
        let (mut cost, mut seen) = (Cost::default(), Vec::new());
        for case in cases {
            let problem = self.problem(case.variation)?;
            let (model, single) = (&problem.model, "single".parse()?);
            let setup = problem.setup(&case.layout, &case.settings);
            let ranks = setup.totals()?;
            let mut flops: f64 = ranks.iter().filter(|_| on_cpu).map(|rank| rank.flops).sum();
            if !seen.contains(&case.variation) {
                seen.push(case.variation);
                flops += Setup { model: &model.unsharded(), layout: &single, ..setup }.totals()?[0]
                    .flops;
            }
            cost.flops += self.steps as f64 * flops;
            cost.elements +=
                self.steps as f64 * model.parameters() as f64 * case.layout.stage_size() as f64;
            cost.host_bytes = cost.host_bytes.max(forecast::host_bytes(model, &ranks, on_cpu));
        }
        Ok(cost)
    }
}
