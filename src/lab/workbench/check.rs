//! Checks a set of kernels on one shape: each one's resources, its bits and its time.
//!
//! The reference is the shipped elementwise kernels and the simple product kernel, which the tests
//! compare with the oracle.

use std::collections::HashSet;
use std::time::Instant;

use serde::Serialize;

use super::comparator::{Candidate, Comparator};
use super::finding::Finding;
use super::harness::KernelHarness;
use super::passes::{PassVerdict, check_passes};
use super::readback::Readback;
use super::test_plan::TestPlan;
use super::watchdog::with_watchdog;
use crate::inspect::*;
use crate::lab::bench::Timing;
use crate::lab::model::{Shape, h100};
use crate::{Device, Error, Iteration, ProductKernel, Result, Settings};

/// The length of the warm-up, and of the timed runs.
const SECONDS: f64 = 0.25;

/// One kernel of one build.
#[derive(Default, Serialize)]
pub struct KernelReport {
    pub kernel: &'static str,
    pub variants: Vec<String>,
    /// These three are the largest of any variant.
    pub registers: usize,
    pub spill_bytes: usize,
    pub shared_bytes: usize,
    /// The sum of its launches in a step. `None` if it did not run in one.
    #[serde(flatten)]
    pub timing: Option<Timing>,
    pub floor_ms: Option<f64>,
    pub finding: Option<Finding>,
    /// What the compiler warned of.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

/// How a kernel's results compare with the reference's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum CheckVerdict {
    /// There is no GPU.
    #[strum(to_string = "not run")]
    NotRun,
    /// Bit for bit.
    Equal,
    /// They differ only as an `--inexact` kernel may.
    #[strum(to_string = "inexact, close to f64")]
    Close,
    /// The check fails.
    Differs,
}

impl KernelReport {
    pub fn verdict(&self, ran: bool, inexact: bool) -> CheckVerdict {
        match &self.finding {
            _ if !ran => CheckVerdict::NotRun,
            None => CheckVerdict::Equal,
            Some(finding) if inexact && finding.is_tolerable() => CheckVerdict::Close,
            Some(_) => CheckVerdict::Differs,
        }
    }
}

type SetUp<'a> = (Comparator<'a>, Vec<Candidate<'a>>);

pub struct KernelCheck<'a> {
    /// `None` compiles for an H100 and runs nothing.
    device: Option<&'a Device>,
    pub(super) test: TestPlan,
    builds: &'a [KernelConfig],
    /// Each build's launches.
    lowered: Vec<Lowered>,
    reference: KernelConfig,
}

impl<'a> KernelCheck<'a> {
    pub fn new(
        device: Option<&'a Device>,
        shape: BatchShape,
        iteration: &Iteration,
        builds: &'a [KernelConfig],
    ) -> Result<Self> {
        let test = TestPlan::new(shape, iteration)?;
        let card = device.and_then(Device::gpu).map_or(h100::CARD, device_info);
        let lower = |kernels| Lowering::new(card, kernels).lower(&test.plan);
        let lowered = builds.iter().map(lower).collect::<Result<_>>()?;
        let reference = KernelConfig::shipped(ProductKernel::Simple);
        Ok(Self { device, test, builds, lowered, reference })
    }

    fn capability(&self) -> (u32, u32) {
        self.device.and_then(Device::gpu).map_or((9, 0), |gpu| gpu.capability)
    }

    fn variants(&self, build: usize) -> Vec<Variant> {
        let mut seen = HashSet::new();
        let launched = self.lowered[build].all().map(|launch| launch.variant.clone());
        // The normalise kernel is checked even where the product kernel does its work.
        let all = launched.chain([Variant::elementwise(Normalise::NAME)]);
        all.filter(|variant| seen.insert(variant.clone())).collect()
    }

    /// A check for each shape. All their kernels are compiled in parallel, into the cache.
    pub fn for_shapes(
        device: Option<&'a Device>,
        shapes: &[Shape],
        iteration: &Iteration,
        builds: &'a [KernelConfig],
    ) -> Result<Vec<Self>> {
        let (mut checks, mut wanted, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for &[batch, rows, columns] in shapes {
            let check = Self::new(device, BatchShape { batch, rows, columns }, iteration, builds)?;
            for (build, kernels) in builds.iter().enumerate() {
                let mut new = check.variants(build);
                new.retain(|it| seen.insert((it.clone(), kernels.sources.of(it.name))));
                wanted.extend(new.into_iter().map(|variant| (&*kernels.sources, variant)));
            }
            checks.push(check);
        }
        checks.first().map(|first| cache::compile(&wanted, first.capability())).transpose()?;
        Ok(checks)
    }

    /// For each build, its kernels in the order of a step, with their resources.
    fn compile(&self) -> Result<Vec<Vec<KernelReport>>> {
        let of_build = |(build, kernels): (usize, &KernelConfig)| {
            let variants = self.variants(build).into_iter();
            let wanted: Vec<_> = variants.map(|variant| (&*kernels.sources, variant)).collect();
            let mut reports: Vec<KernelReport> = Vec::new();
            let compiled = cache::compile(&wanted, self.capability())?;
            for ((_, variant), compiled) in wanted.iter().zip(compiled) {
                let kernel = variant.name;
                let known = reports.iter().position(|report| report.kernel == kernel);
                let at = known.unwrap_or_else(|| {
                    let floor_ms = self.test.floor_ms(kernel);
                    reports.push(KernelReport { kernel, floor_ms, ..KernelReport::default() });
                    reports.len() - 1
                });
                let report = &mut reports[at];
                report.variants.push(variant.to_string());
                report.registers = report.registers.max(compiled.count(" registers"));
                report.spill_bytes = report.spill_bytes.max(compiled.count(" bytes spill stores"));
                report.shared_bytes =
                    report.shared_bytes.max(variant.shared_bytes + compiled.count(" bytes smem"));
                let warns =
                    |line: &&str| line.contains("warning") || line.contains("Performance Loss");
                report.warnings.extend(compiled.log.lines().filter(warns).map(String::from));
            }
            Ok(reports)
        };
        self.builds.iter().enumerate().map(of_build).collect()
    }

    /// For each build, a report on each kernel. One that takes over `seconds` ends the process.
    pub fn run(&self, seconds: u32, inexact: bool, timed: bool) -> Result<Vec<Vec<KernelReport>>> {
        let mut reports = self.compile()?;
        let Some(device) = self.device else { return Ok(reports) };
        with_watchdog(seconds, |running| {
            let (mut comparator, mut candidates) = self.set_up(device, inexact)?;
            self.compare(&mut comparator, &mut candidates, &mut reports, running)?;
            if timed { self.time(&mut candidates, &mut reports) } else { Ok(()) }
        })?;
        Ok(reports)
    }

    /// Adds the findings. `running` is told of each kernel before it starts.
    fn compare(
        &self,
        comparator: &mut Comparator,
        candidates: &mut [Candidate],
        reports: &mut [Vec<KernelReport>],
        running: &dyn Fn(&str),
    ) -> Result<()> {
        let mut record = |build: usize, kernel: &str, finding: Option<Finding>| {
            if let Some(report) = reports[build].iter_mut().find(|report| report.kernel == kernel) {
                report.finding = finding;
            }
        };
        running("guard");
        for (build, candidate) in candidates.iter_mut().enumerate() {
            record(build, "guard", comparator.guard(candidate)?);
        }
        for ops in self.test.groups() {
            comparator.advance(ops.clone())?;
            for (build, candidate) in candidates.iter_mut().enumerate() {
                let launch =
                    self.lowered[build].launches.iter().find(|launch| launch.ops.end == ops.end);
                let kernel = launch.map_or("normalise", |launch| launch.variant.name);
                running(kernel);
                let failed = |error| Error::driver(&format!("kernel {kernel}"), error);
                record(build, kernel, comparator.group(candidate, ops.clone()).map_err(failed)?);
            }
        }
        Ok(())
    }

    pub(super) fn set_up(&self, device: &Device, inexact: bool) -> Result<SetUp<'_>> {
        let test = &self.test;
        let after = KernelHarness::new(device, test, &self.reference, None)?;
        let candidate = |(kernels, lowered): (&KernelConfig, &Lowered)| {
            let mut traced = device.clone();
            traced.trace = Some(Trace::default());
            let mut launches = lowered.launches.iter();
            let resident = launches.find(|launch| launch.variant.is_resident);
            let resident =
                resident.map(|launch| test.plan.ops[launch.ops.start].product().is_none());
            let harness = KernelHarness::new(&traced, test, kernels, Some(&after))?;
            Ok(Candidate { harness, plan: test.plan.clone(), resident })
        };
        let candidates =
            self.builds.iter().zip(&self.lowered).map(candidate).collect::<Result<_>>()?;
        let before = KernelHarness::new(device, test, &self.reference, Some(&after))?;
        let readback = Readback::new(device);
        Ok((Comparator { test, before, after, readback, inexact }, candidates))
    }

    /// The builds take whole steps in turn, with an event on each side of every launch.
    fn time(&self, candidates: &mut [Candidate], reports: &mut [Vec<KernelReport>]) -> Result<()> {
        let prepare =
            |candidate: &mut Candidate| candidate.harness.engine.prepare(self.test.plan.clone());
        let programs = candidates.iter_mut().map(prepare).collect::<Result<Vec<_>>>()?;
        let mut rounds = |count: usize| {
            let (started, mut traces) = (Instant::now(), Vec::new());
            for build in (0..count * programs.len()).map(|turn| turn % programs.len()) {
                let harness = &mut candidates[build].harness;
                harness.issue(&programs[build])?;
                let trace = harness.engine.device.trace.as_ref();
                traces.extend(trace.map(|trace| (build, std::mem::take(&mut *lock(trace)))));
            }
            candidates[0].harness.engine.device.synchronize()?;
            Result::<_>::Ok((started.elapsed(), traces))
        };
        let count = ((SECONDS / rounds(1)?.0.as_secs_f64()) as usize).clamp(3, 100);
        // The first half of the rounds is the warm-up.
        let traces = rounds(2 * count)?.1.split_off(count * programs.len());
        for (build, reports) in reports.iter_mut().enumerate() {
            for report in reports {
                // The guard's span has only a name. Every other launch's detail is its variant.
                let is_own = |span: &&Traced| match &span.detail {
                    Some(variant) => report.variants.contains(variant),
                    None => span.name == report.kernel,
                };
                let mut times = Vec::new();
                for (_, trace) in traces.iter().filter(|(owner, _)| *owner == build) {
                    let spans: Vec<_> = trace.iter().filter(is_own).collect();
                    if !spans.is_empty() {
                        let ms = spans.iter().map(|span| span.end.milliseconds_since(&span.start));
                        times.push(ms.sum::<Result<f64>>()?);
                    }
                }
                report.timing = (!times.is_empty()).then(|| Timing::of(times));
            }
        }
        Ok(())
    }
}

/// The edited or added files that none of the checked kernels reads, because no shape launched one that does.
pub fn unchecked_edits<'a>(builds: &'a [KernelConfig], checked: &[&str]) -> Vec<&'a str> {
    let (shipped, own) = (&builds[0].sources, &builds[builds.len() - 1].sources);
    let read: HashSet<_> =
        checked.iter().flat_map(|kernel| own.of(kernel)).map(|it| it.0).collect();
    let edited = own.files.iter().filter(|&(name, text)| shipped.files.get(name) != Some(text));
    edited.map(|(name, _)| name.as_str()).filter(|name| !read.contains(name)).collect()
}

/// A quick check of edited kernels that are not marked as inexact. It fails if they change any bit.
pub fn require_exact(device: &Device, iteration: &Iteration, settings: &Settings) -> Result<()> {
    let applies = !settings.inexact && device.gpu().is_some();
    let Some(folder) = settings.kernel_dir.as_ref().filter(|_| applies) else { return Ok(()) };
    let builds = [KernelConfig::load(settings)?];
    let shapes = [[20, 640, 904], [5, 72, 200], [3, 24, 600]];
    let refuse = |place: &dyn std::fmt::Display| {
        let reason = "its kernels change the bits, which needs --inexact";
        Err(Error::file(folder, format!("{reason}. They differ at {place}")))
    };
    for check in KernelCheck::for_shapes(Some(device), &shapes, iteration, &builds)? {
        let reports = check.run(120, false, false)?;
        if let Some(finding) = reports[0].iter().find_map(|report| report.finding.as_ref()) {
            return refuse(finding);
        }
    }
    if settings.fused
        && builds[0].sources.has_edited_passes()
        && let PassVerdict::Differs(place) = check_passes(device, iteration, settings, 120)?
    {
        return refuse(&format!("passes.cuh: {place}"));
    }
    let differs = super::check_rules(device, settings, 120)?;
    differs.map_or(Ok(()), |place| refuse(&format!("a step with the other rules: {place}")))
}
