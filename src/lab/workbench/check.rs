//! The trial of a set of kernels on one shape: each one's resources, its bits and its time.
//!
//! The reference is the shipped elementwise kernels and the simple product kernel, which the tests hold
//! to the oracle.

mod course;
mod desk;
mod exact;
mod finding;
mod judge;
mod results;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::time::Instant;

use course::Course;
use desk::Desk;
pub use finding::Finding;
use judge::{Candidate, Judge};
use serde::Serialize;

use super::bench::Timing;
use super::forecast::H100_MULTIPROCESSORS;
use super::mirror::Mirrors;
use crate::backend::cuda::lowering::{Lowered, Lowering};
use crate::backend::cuda::{cache, card_of};
use crate::device::trace::Trace;
use crate::kernel::{BatchShape, Card, Kit, Variant};
use crate::{Device, Iteration, ProductKernel, Result, lock};

/// Of the warm-up, and again of the runs that count.
const SECONDS: f64 = 0.25;

/// One kernel of one build.
#[derive(Serialize)]
pub struct Report {
    pub kernel: &'static str,
    pub variants: Vec<String>,
    /// The most of any variant.
    pub registers: usize,
    pub spill_bytes: usize,
    pub shared_bytes: usize,
    /// Of all its launches in a step. `None` if it did not run in one.
    #[serde(flatten)]
    pub timing: Option<Timing>,
    pub floor_ms: Option<f64>,
    pub finding: Option<Finding>,
    /// What the compiler warned of.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

pub(crate) struct Trial<'a> {
    /// `None` to compile for an H100, and no more.
    device: Option<&'a Device>,
    course: Course,
    builds: &'a [Kit],
    /// Each build's launches.
    lowered: Vec<Lowered>,
    reference: Kit,
}

impl<'a> Trial<'a> {
    pub fn new(
        device: Option<&'a Device>,
        shape: BatchShape,
        iteration: &Iteration,
        builds: &'a [Kit],
    ) -> Result<Self> {
        let course = Course::new(shape, iteration)?;
        let h100 = Card { hopper: true, multiprocessors: H100_MULTIPROCESSORS };
        let card = device.and_then(Device::gpu).map_or(h100, card_of);
        let lower = |kit| Lowering::new(card, kit).lower(&course.plan);
        let lowered = builds.iter().map(lower).collect::<Result<_>>()?;
        Ok(Self { device, course, builds, lowered, reference: Kit::shipped(ProductKernel::Simple) })
    }

    fn capability(&self) -> (u32, u32) {
        self.device.and_then(Device::gpu).map_or((9, 0), |gpu| gpu.capability)
    }

    fn variants(&self, build: usize) -> Vec<Variant> {
        let mut seen = HashSet::new();
        let launched = self.lowered[build].all().map(|launch| launch.variant);
        // Normalising is judged even where the products do it themselves.
        let all = launched.chain([Variant::Elementwise(crate::kernel::Elementwise::Normalise)]);
        all.filter(|&variant| seen.insert(variant)).collect()
    }

    /// Compiles the kernels of several trials side by side, so that each then finds them in the cache.
    pub fn compile_all(trials: &[Self]) -> Result<()> {
        let (mut wanted, mut seen) = (Vec::new(), HashSet::new());
        for (trial, (build, kit)) in trials
            .iter()
            .flat_map(|trial| trial.builds.iter().enumerate().map(move |build| (trial, build)))
        {
            let new = trial
                .variants(build)
                .into_iter()
                .filter(|&variant| seen.insert((variant, kit.sources.of(variant.name()))));
            wanted.extend(new.map(|variant| (&*kit.sources, variant)));
        }
        trials.first().map_or(Ok(()), |first| cache::compile(&wanted, first.capability()).map(drop))
    }

    /// For each build, its kernels in the order of a step, with their resources.
    pub fn compile(&self) -> Result<Vec<Vec<Report>>> {
        let of_build = |(build, kit): (usize, &Kit)| {
            let wanted: Vec<_> =
                self.variants(build).into_iter().map(|variant| (&*kit.sources, variant)).collect();
            let mut reports: Vec<Report> = Vec::new();
            for (&(_, variant), compiled) in
                wanted.iter().zip(cache::compile(&wanted, self.capability())?)
            {
                let kernel = variant.name();
                let at = reports
                    .iter()
                    .position(|report| report.kernel == kernel)
                    .unwrap_or(reports.len());
                reports.extend(
                    (at == reports.len())
                        .then(|| Report::new(kernel, self.course.floor_ms(kernel))),
                );
                let report = &mut reports[at];
                report.variants.push(variant.to_string());
                report.registers = report.registers.max(compiled.count(" registers"));
                report.spill_bytes = report.spill_bytes.max(compiled.count(" bytes spill stores"));
                report.shared_bytes =
                    report.shared_bytes.max(variant.shared_bytes() + compiled.count(" bytes smem"));
                let warns =
                    |line: &&str| line.contains("warning") || line.contains("Performance Loss");
                report.warnings.extend(compiled.log.lines().filter(warns).map(String::from));
            }
            Ok(reports)
        };
        self.builds.iter().enumerate().map(of_build).collect()
    }

    /// Adds the verdicts, and if it is `timed`, the times. `running` hears of each kernel before it starts.
    pub fn run(
        &self,
        reports: &mut [Vec<Report>],
        inexact: bool,
        timed: bool,
        running: &dyn Fn(&str),
    ) -> Result<()> {
        let Some(device) = self.device else { return Ok(()) };
        let (mut judge, mut candidates) = self.set_up(device, inexact)?;
        let mut file = |build: usize, kernel: &str, finding: Option<Finding>| {
            reports[build]
                .iter_mut()
                .filter(|report| report.kernel == kernel)
                .for_each(|report| report.finding = finding.clone());
        };
        running("guard");
        for (build, candidate) in candidates.iter_mut().enumerate() {
            file(build, "guard", judge.guard(candidate)?);
        }
        for ops in self.course.groups() {
            judge.advance(ops.clone())?;
            for (build, candidate) in candidates.iter_mut().enumerate() {
                let launch =
                    self.lowered[build].launches.iter().find(|launch| launch.ops.end == ops.end);
                let kernel = launch.map_or("normalise", |launch| launch.variant.name());
                running(kernel);
                let finding = judge.group(candidate, ops.clone());
                file(
                    build,
                    kernel,
                    finding.map_err(|error| {
                        crate::Error::driver(&format!("kernel {kernel}"), error)
                    })?,
                );
            }
        }
        if timed { self.time(&mut candidates, reports) } else { Ok(()) }
    }

    fn set_up(&self, device: &Device, inexact: bool) -> Result<(Judge<'_>, Vec<Candidate<'_>>)> {
        let course = &self.course;
        let after = Desk::new(device, course, &self.reference, None)?;
        let candidate = |(kit, lowered): (&Kit, &Lowered)| {
            let mut traced = device.clone();
            traced.trace = Some(Trace::default());
            let resident = lowered
                .launches
                .iter()
                .find(|launch| matches!(launch.variant, Variant::Resident(..)));
            let resident =
                resident.map(|launch| course.plan.ops[launch.ops.start].product().is_none());
            Ok(Candidate {
                desk: Desk::new(&traced, course, kit, Some(&after))?,
                plan: course.plan.clone(),
                resident,
            })
        };
        let candidates =
            self.builds.iter().zip(&self.lowered).map(candidate).collect::<Result<_>>()?;
        let before = Desk::new(device, course, &self.reference, Some(&after))?;
        Ok((Judge { course, before, after, mirrors: Mirrors::new(device), inexact }, candidates))
    }

    /// The builds take whole steps in turn, with an event on each side of every launch.
    fn time(&self, candidates: &mut [Candidate], reports: &mut [Vec<Report>]) -> Result<()> {
        let prepare =
            |candidate: &mut Candidate| candidate.desk.engine.prepare(self.course.plan.clone());
        let programs = candidates.iter_mut().map(prepare).collect::<Result<Vec<_>>>()?;
        let mut rounds = |count: usize| {
            let (started, mut traces) = (Instant::now(), Vec::new());
            for build in (0..count * programs.len()).map(|turn| turn % programs.len()) {
                let desk = &mut candidates[build].desk;
                desk.issue(&programs[build])?;
                traces.extend(
                    desk.engine
                        .device()
                        .trace
                        .as_ref()
                        .map(|trace| (build, std::mem::take(&mut *lock(trace)))),
                );
            }
            candidates[0].desk.engine.device().synchronize().map(|()| (started.elapsed(), traces))
        };
        let count = ((SECONDS / rounds(1)?.0.as_secs_f64()) as usize).clamp(3, 100);
        let mut times: BTreeMap<(usize, String), Vec<f64>> = BTreeMap::new();
        for (build, trace) in rounds(2 * count)?.1.into_iter().skip(count * programs.len()) {
            let mut sums: BTreeMap<&str, f64> = BTreeMap::new();
            for span in &trace {
                let kernel = span.detail.as_ref().and_then(|variant| variant.split(' ').next());
                *sums.entry(kernel.unwrap_or(span.name)).or_default() +=
                    span.end.milliseconds_since(&span.start)?;
            }
            sums.into_iter()
                .for_each(|(kernel, ms)| times.entry((build, kernel.into())).or_default().push(ms));
        }
        for (build, report) in reports
            .iter_mut()
            .enumerate()
            .flat_map(|(build, own)| own.iter_mut().map(move |report| (build, report)))
        {
            report.timing = times.remove(&(build, report.kernel.into())).map(Timing::of);
        }
        Ok(())
    }
}

impl Report {
    fn new(kernel: &'static str, floor_ms: Option<f64>) -> Self {
        let (variants, warnings) = (Vec::new(), Vec::new());
        Self {
            kernel,
            variants,
            registers: 0,
            spill_bytes: 0,
            shared_bytes: 0,
            timing: None,
            floor_ms,
            finding: None,
            warnings,
        }
    }
}
