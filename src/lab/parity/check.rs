//! The parity sweep: every rank's weights and state against the oracle's, with no tolerance.

mod cases;
#[cfg(test)]
mod faults;
mod shrink;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::PathBuf;

pub use cases::{Case, Sweep, Variation};
pub use shrink::shrink;

use super::forecast::{self, Setup};
use super::{Ending, Mismatch, Problem, World, bench, reference};
use crate::backend::Arithmetic;
use crate::transport::Registration;
use crate::{DType, Device, Error, Layout, Offload, Result, Settings};

/// How far from f64 a card with other tensor cores may end, relative to the summed updates. bf16
/// operands on Hopper come to about 3.5%.
const F64_BOUND: f64 = 0.05;

/// What the ranks are held to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standard {
    Oracle,
    /// The card does not round as Hopper does. Layouts must still equal one rank on that card, and
    /// that must be close to f64.
    SingleRank,
}

impl Standard {
    pub fn for_device(device: &Device) -> Result<Self> {
        Ok(if Arithmetic::matches_model(device)? { Self::Oracle } else { Self::SingleRank })
    }
}

pub struct Verdict {
    pub mismatch: Option<Mismatch>,
    /// Of the whole tensors that the ranks ended with.
    pub digest: String,
    pub product_kernels: Vec<String>,
    pub registration: Option<Registration>,
}

/// Runs cases, and keeps what each variation should end with.
pub struct Judge<'a> {
    sweep: &'a Sweep,
    world: &'a World,
    standard: Standard,
    /// Where checkpoints go for a moment. Every rank must see it.
    pub scratch: PathBuf,
    expected: HashMap<Variation, (Ending, Option<Mismatch>)>,
}

impl<'a> Judge<'a> {
    pub fn new(sweep: &'a Sweep, world: &'a World, standard: Standard) -> Self {
        Self { sweep, world, standard, scratch: std::env::temp_dir(), expected: HashMap::new() }
    }

    /// Only the leading process gets a verdict.
    pub fn run(&mut self, case: &Case) -> Result<Option<Verdict>> {
        let (problem, layout) = (self.sweep.problem(case.variation)?, &case.layout);
        let ranks = self.take_steps(&problem, case)?;
        if !self.world.leads() {
            return Ok(None);
        }
        let model = &problem.model;
        let setup = Setup { model, layout, options: problem.options(), settings: &case.settings };
        setup.check(problem.clip.as_ref())?;
        let forecasts = setup.totals_on(&self.world.device, problem.clip.as_ref())?;
        if let Some((forecast, rank)) =
            forecasts.iter().zip(&ranks).find(|(a, b)| a.ledger != b.ledger)
        {
            let (number, forecast, found) = (forecast.rank, forecast.ledger, rank.ledger);
            return Err(Error::Plan(format!(
                "rank {number} was forecast {forecast:?}, but has {found:?}"
            )));
        }

        // Only the plain variation comes back after others, so memory holds two at most.
        self.expected
            .retain(|&variation, _| [Variation::Plain, case.variation].contains(&variation));
        let (expected, inaccuracy) = match (self.expected.entry(case.variation), self.standard) {
            (Entry::Occupied(known), _) => known.into_mut(),
            (Entry::Vacant(new), Standard::Oracle) => {
                new.insert((reference::run(&problem, case.settings.guard)?, None))
            }
            (Entry::Vacant(new), Standard::SingleRank) => {
                new.insert(single_rank(&self.world.device, &problem, case)?)
            }
        };
        // NaNs would be equal under any layout, and prove nothing.
        expected.check_finite(&problem)?;
        let mismatch =
            expected.first_mismatch(&ranks, model, layout)?.or_else(|| inaccuracy.clone());
        let whole = Ending::assemble(&ranks, model, layout)?;
        Ok(Some(Verdict {
            mismatch,
            digest: whole.digest(),
            product_kernels: whole.product_kernels,
            registration: whole.registration,
        }))
    }

    fn take_steps(&self, problem: &Problem, case: &Case) -> Result<Vec<Ending>> {
        let (world, mut problem) = (self.world, problem.clone());
        if case.switched {
            let modes = [Offload::State, Offload::All, Offload::None].into_iter().cycle();
            problem.steps.iter_mut().zip(modes).for_each(|(step, mode)| step.offload = Some(mode));
        }
        let Some(first) = &case.resumed_from else {
            return world.run(&problem, &case.layout, &case.settings);
        };
        let create = || tempfile::Builder::new().prefix("orthostep-").tempdir_in(&self.scratch);
        let own = world
            .leads()
            .then(create)
            .transpose()
            .map_err(|error| Error::file(&self.scratch, error))?;
        let folder: PathBuf =
            world.broadcast(own.iter().map(|own| own.path().join("saved")).collect())?;
        let [before, after] = problem.split(problem.steps.len() / 2, &folder);
        let earlier = world.run(
            &before,
            first,
            &Settings { offload: Offload::All, ..case.settings.clone() },
        )?;
        let mut ranks = world.run(&after, &case.layout, &case.settings)?;
        for rank in &mut ranks {
            rank.skipped.splice(0..0, earlier[0].skipped.iter().cloned());
        }
        Ok(ranks)
    }
}

/// One rank's result, and the first f32 weight in it that is too far from f64.
fn single_rank(
    device: &Device,
    problem: &Problem,
    case: &Case,
) -> Result<(Ending, Option<Mismatch>)> {
    let single: Layout = "single".parse()?;
    let mut whole = problem.clone();
    whole.model = problem.model.unsharded();
    let ending = World::local(device, std::time::Duration::MAX)
        .run(&whole, &single, &case.settings)?
        .remove(0);
    // The truth has no clip, and rounding to bf16 alone can exceed a small update.
    let truths =
        if problem.clip.is_none() { reference::truth(problem)? } else { Default::default() };
    let inaccuracy = truths.into_iter().find_map(|(tensor, truth)| {
        let state = &ending.tensors[&tensor];
        let weight = Some(state.master.as_ref().unwrap_or(&state.weight))
            .filter(|weight| weight.dtype == DType::F32)?;
        let error =
            Some(truth.error_of(weight)).filter(|error| error.is_nan() || *error > F64_BOUND)?;
        let detail =
            format!("{:.1}% from f64, which is over {}%", 100.0 * error, 100.0 * F64_BOUND);
        Some(Mismatch { rank: 0, tensor, part: "weight", coordinate: Vec::new(), detail })
    });
    Ok((ending, inaccuracy))
}

/// A rough forecast of what a sweep takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// In the products that the host computes.
    pub flops: f64,
    /// That ranks make, move and compare.
    pub elements: f64,
    pub host_bytes: usize,
}

impl Cost {
    /// With products at a rate measured now.
    pub fn seconds_here(&self) -> f64 {
        const SECONDS_AN_ELEMENT: f64 = 10e-9;
        self.flops / (2.0 * bench::model_rate_now()) + self.elements * SECONDS_AN_ELEMENT
    }
}

impl Sweep {
    pub fn cost(&self, cases: &[Case], on_cpu: bool) -> Result<Cost> {
        let (mut cost, mut seen) = (Cost::default(), Vec::new());
        for case in cases {
            let problem = self.problem(case.variation)?;
            let (model, options, single) = (&problem.model, problem.options(), "single".parse()?);
            let setup = Setup { model, layout: &case.layout, options, settings: &case.settings };
            let ranks = setup.totals()?;
            let mut flops: f64 = ranks.iter().filter(|_| on_cpu).map(|rank| rank.flops).sum();
            if !seen.contains(&case.variation) {
                seen.push(case.variation);
                flops += Setup { model: &model.unsharded(), layout: &single, ..setup }.totals()?[0]
                    .flops;
            }
            cost.flops += self.steps as f64 * flops;
            cost.elements += [self.steps, model.parameters(), case.layout.stage_size()]
                .map(|n| n as f64)
                .iter()
                .product::<f64>();
            cost.host_bytes = cost.host_bytes.max(forecast::host_bytes(model, &ranks, on_cpu));
        }
        Ok(cost)
    }
}
