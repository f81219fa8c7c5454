//! Runs one case of the sweep, and compares its result with the reference.

use std::collections::{HashMap, hash_map};
use std::path::PathBuf;
use std::time::Duration;

use super::cases::{Case, Sweep, Variation};
use super::reference;
use crate::lab::launch::RankRunner;
use crate::lab::model::forecast::RankForecast;
use crate::lab::model::{Mismatch, Problem, RunResult};
use crate::transport::Registration;
use crate::{DType, Device, Error, Layout, Offload, Result, Settings};

/// How far from f64 a card with other tensor cores may end, relative to the summed updates. bf16
/// operands on Hopper come to about 3.5%.
const F64_BOUND: f64 = 0.05;

/// What the ranks must equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParityTarget {
    Oracle,
    /// The card rounds as none of the models. Layouts must still equal one rank on that card, and
    /// that must be close to f64.
    SingleRank,
}

impl ParityTarget {
    pub fn for_device(device: &Device) -> Result<Self> {
        Ok(if device.tensor_core()?.is_some() { Self::Oracle } else { Self::SingleRank })
    }
}

pub struct CaseResult {
    pub mismatch: Option<Mismatch>,
    /// The digest of the whole tensors that the ranks ended with.
    pub digest: String,
    pub product_kernels: Vec<String>,
    pub registration: Option<Registration>,
}

/// A result, and where it is itself too far from f64.
type Expected = (RunResult, Option<Mismatch>);

/// Runs cases, and caches each variation's expected result.
pub struct ParityCheck<'a> {
    sweep: &'a Sweep,
    runner: &'a RankRunner,
    target: ParityTarget,
    /// A folder for temporary checkpoints. Every rank must see it.
    pub scratch: PathBuf,
    expected: HashMap<Variation, Expected>,
}

impl<'a> ParityCheck<'a> {
    pub fn new(sweep: &'a Sweep, runner: &'a RankRunner, target: ParityTarget) -> Self {
        Self { sweep, runner, target, scratch: std::env::temp_dir(), expected: HashMap::new() }
    }

    /// Only the leader gets a result.
    pub fn run(&mut self, case: &Case) -> Result<Option<CaseResult>> {
        let (problem, layout) = (self.sweep.problem(case.variation)?, &case.layout);
        let ranks = self.take_steps(&problem, case)?;
        if !self.runner.is_leader() {
            return Ok(None);
        }
        let model = &problem.model;
        let setup = problem.setup(layout, &case.settings);
        setup.check(problem.clip.as_ref())?;
        let forecasts = setup.totals_on(&self.runner.device, problem.clip.as_ref())?;
        for (RankForecast { rank, ledger, .. }, result) in forecasts.iter().zip(&ranks) {
            if *ledger != result.ledger {
                let reason =
                    format!("rank {rank} was forecast {ledger:?}, but has {:?}", result.ledger);
                return Err(Error::Plan(reason));
            }
        }

        // Only the plain variation recurs after others, so the cache holds at most two.
        self.expected
            .retain(|&variation, _| [Variation::Plain, case.variation].contains(&variation));
        let (expected, inaccuracy) = match self.expected.entry(case.variation) {
            hash_map::Entry::Occupied(known) => known.into_mut(),
            hash_map::Entry::Vacant(new) => new.insert(match self.target {
                ParityTarget::Oracle => on_oracle(&self.runner.device, &problem, case)?,
                ParityTarget::SingleRank => single_rank(&self.runner.device, &problem, case)?,
            }),
        };
        // NaNs would be equal under any layout, and prove nothing.
        expected.check_finite(&problem)?;
        let mismatch =
            expected.first_mismatch(&ranks, model, layout)?.or_else(|| inaccuracy.clone());
        let whole = RunResult::assemble(&ranks, model, layout)?;
        let (digest, RunResult { product_kernels, registration, .. }) = (whole.digest(), whole);
        Ok(Some(CaseResult { mismatch, digest, product_kernels, registration }))
    }

    fn take_steps(&self, problem: &Problem, case: &Case) -> Result<Vec<RunResult>> {
        let (runner, mut problem) = (self.runner, problem.clone());
        if case.switched {
            let modes = [Offload::State, Offload::All, Offload::None].into_iter().cycle();
            problem.steps.iter_mut().zip(modes).for_each(|(step, mode)| step.offload = Some(mode));
        }
        let Some(first) = &case.resumed_from else {
            return runner.run(&problem, &case.layout, &case.settings);
        };
        let create = || tempfile::Builder::new().prefix("orthostep-").tempdir_in(&self.scratch);
        let own = runner.is_leader().then(create).transpose();
        let own = own.map_err(|error| Error::file(&self.scratch, error))?;
        let folder: PathBuf =
            runner.broadcast(own.iter().map(|own| own.path().join("saved")).collect())?;
        let [before, after] = problem.split(problem.steps.len() / 2, &folder);
        let offloaded = Settings { offload: Offload::All, ..case.settings.clone() };
        let earlier = runner.run(&before, first, &offloaded)?;
        let mut ranks = runner.run(&after, &case.layout, &case.settings)?;
        for rank in &mut ranks {
            rank.skipped.splice(0..0, earlier[0].skipped.iter().cloned());
            rank.grad_norms.splice(0..0, earlier[0].grad_norms.iter().copied());
        }
        Ok(ranks)
    }
}

/// The oracle's result, under the device's rounding.
fn on_oracle(device: &Device, problem: &Problem, case: &Case) -> Result<Expected> {
    let unknown = || Error::option("tensor core", format!("the oracle has no model of {device}"));
    let tensor_core = device.tensor_core()?.ok_or_else(unknown)?;
    Ok((reference::run_on(tensor_core, problem, case.settings.guard)?, None))
}

/// One rank's result, and the first f32 weight in it that is too far from f64.
fn single_rank(device: &Device, problem: &Problem, case: &Case) -> Result<Expected> {
    let single: Layout = "single".parse()?;
    let mut whole = problem.clone();
    whole.model = problem.model.unsharded();
    let result =
        RankRunner::local(device, Duration::MAX).run(&whole, &single, &case.settings)?.remove(0);
    // The f64 run has no QK-clip, and rounding to bf16 alone can exceed a small update.
    let truths =
        if problem.clip.is_none() { reference::truth(problem)? } else { Default::default() };
    let inaccuracy = truths.into_iter().find_map(|(tensor, truth)| {
        let state = &result.tensors[&tensor];
        let weight = Some(state.master().unwrap_or(&state.weight))
            .filter(|weight| weight.dtype == DType::F32)?;
        let error =
            Some(truth.error_of(weight)).filter(|error| error.is_nan() || *error > F64_BOUND)?;
        let detail =
            format!("{:.1}% from f64, which is over {}%", 100.0 * error, 100.0 * F64_BOUND);
        Some(Mismatch { rank: 0, tensor, buffer: "weight".into(), coordinate: Vec::new(), detail })
    });
    Ok((result, inaccuracy))
}
