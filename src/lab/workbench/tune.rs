//! Searches the product kernel's launch choices for one batch, one dimension at a time.

use std::collections::BTreeSet;

use super::readback::Readback;
use crate::inspect::*;
use crate::lab::bench::{TIMING_SECONDS, time_for};
use crate::lab::model::forecast::Setup;
use crate::lab::model::{Array, Workloads};
use crate::{
    DType, Device, Error, Iteration, Orthogonalizer, ProductKernel, Result, Settings, Tensor,
};

/// The length of a candidate's warm-up, and of its timed runs. The winner and the default heuristic
/// are then timed for longer.
const SECONDS: f64 = 0.06;
/// A smaller gain may be noise.
const LEAST_GAIN: f64 = 1.01;

/// Is given each candidate, with its time, or `None` if its bits differ.
type Listener<'a> = &'a mut dyn FnMut(Choice, Option<f64>);

pub struct Tuner<'a> {
    device: &'a Device,
    kernels: &'a KernelConfig,
    iteration: &'a Iteration,
    shape: BatchShape,
    /// These have no limit on the workspace, so the batch is not split.
    settings: Settings,
    input: Tensor,
    expected: Tensor,
    output: Tensor,
    readback: Readback,
}

impl<'a> Tuner<'a> {
    /// The bits to match are those of the simple kernel. If `inexact`, they are those of the given kernels'
    /// own default choice.
    pub fn new(
        device: &'a Device,
        kernels: &'a KernelConfig,
        iteration: &'a Iteration,
        shape: BatchShape,
        inexact: bool,
    ) -> Result<Self> {
        let size = [shape.batch, shape.rows, shape.columns];
        let input = Array::noise(DType::Bf16, &size, 0, 1.0).upload(device)?;
        let zeros = || Tensor::zeros(device, iteration.operand, &size);
        let (expected, output) = (zeros()?, zeros()?);
        let settings = Settings { workspace_bytes: usize::MAX / 2, ..Settings::default() };
        let reference =
            if inexact { kernels.clone() } else { KernelConfig::shipped(ProductKernel::Simple) };
        Orthogonalizer::with_kernels(device, iteration.clone(), reference, settings.clone())?
            .run(&input, &expected)?;
        let readback = Readback::new(device);
        Ok(Self { device, kernels, iteration, shape, settings, input, expected, output, readback })
    }

    /// The table's entry. Its choice is empty if nothing beats the default heuristic.
    pub fn run(&mut self, listener: Listener) -> Result<Tuned> {
        let (heuristic, mut best, mut tried) = (Choice::default(), None, Vec::new());
        for round in 0..4 {
            let mut candidates =
                self.candidates(round, best.map_or(heuristic, |(choice, _)| choice));
            candidates.retain(|choice| !tried.contains(choice));
            for choice in self.compiled(candidates)? {
                let ms = self.measure(choice, SECONDS)?;
                listener(choice, ms);
                tried.push(choice);
                let timed = ms.map(|ms| (choice, ms));
                best = best.into_iter().chain(timed).min_by(|a, b| a.1.total_cmp(&b.1));
            }
        }
        let none = || {
            Error::option("kernels", format!("no choice for {} gives the right bits", self.shape))
        };
        let (choice, _) = best.ok_or_else(none)?;
        let (ms, default_ms) =
            (self.measure(choice, TIMING_SECONDS)?, self.measure(heuristic, TIMING_SECONDS)?);
        let gains =
            ms.is_some_and(|ms| default_ms.is_none_or(|default| default >= LEAST_GAIN * ms));
        let (choice, ms) = if gains { (choice, ms) } else { (heuristic, default_ms) };
        let BatchShape { batch, rows, columns } = self.shape;
        let device = self.device.gpu().map(|gpu| gpu.name.clone());
        Ok(Tuned { shape: [batch, rows, columns], choice, ms, default_ms, device })
    }

    /// Round 0 varies the tile and the cluster, 1 the window, 2 the order, and 3 the stages.
    fn candidates(&self, round: usize, best: Choice) -> Vec<Choice> {
        let BatchShape { batch, rows, columns } = self.shape;
        let (tile, resident) =
            (best.kernel.and_then(TileShape::of), ResidentShape::of(rows, columns));
        match round {
            0 => {
                let mut all = vec![best];
                all.extend(resident.map(|_| Choice::of(ProductKernel::Resident)));
                for &kernel in ProductKernel::ALL.iter().filter(|&&k| TileShape::of(k).is_some()) {
                    let sized = |size| Choice { cluster: Some(size), ..Choice::of(kernel) };
                    all.extend([1, 2].map(sized));
                }
                all.extend((rows.min(columns) <= 64).then(|| Choice::of(ProductKernel::Thin)));
                // On Hopper these never win.
                if self.device.gpu().is_some_and(|gpu| gpu.capability != (9, 0)) {
                    all.extend(
                        [32, 64, 128].map(|side| Choice {
                            tile: Some(side),
                            ..Choice::of(ProductKernel::Mma)
                        }),
                    );
                }
                all
            }
            1 if tile.is_some() || best.tile.is_some() || resident.is_none() => {
                // Much smaller windows only make tiles wait.
                let least = (8 << 20) / rows.min(columns).pow(2) / 2;
                let mut windows = vec![1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256];
                windows.retain(|window| (least..=batch / 2).contains(window));
                windows.extend([0, batch]);
                windows.into_iter().map(|window| Choice { window: Some(window), ..best }).collect()
            }
            2 if rows.min(columns) > 512 => {
                let bands = [512, 1024, 4096, 1 << 16].into_iter().filter(|&n| rows > n.min(2048));
                bands.map(|band| Choice { band_rows: Some(band), ..best }).collect()
            }
            3 => {
                let usual = tile.map(|tile| tile.stages).or(resident.map(|shape| shape.stages));
                let usual = if best.tile.is_some() { Some(4) } else { usual };
                let others = usual.into_iter().flat_map(|usual| [usual - 2, usual - 1, 2 * usual]);
                others.map(|stages| Choice { stages: Some(stages), ..best }).collect()
            }
            _ => Vec::new(),
        }
    }

    fn kernels_with(&self, choice: Choice) -> KernelConfig {
        let mut kernels = self.kernels.clone();
        kernels.launch_file.choice = choice.or(kernels.launch_file.choice);
        kernels
    }

    /// Keeps the candidates that fit the card, and compiles their kernels in parallel.
    fn compiled(&self, mut candidates: Vec<Choice>) -> Result<Vec<Choice>> {
        let gpu = self.device.gpu().ok_or_else(|| Error::option("backend", "tuning needs cuda"))?;
        let BatchShape { batch, rows, columns } = self.shape;
        let plan =
            plan_orthogonalize([batch, rows, columns], self.iteration, &self.settings, [false; 2]);
        let mut variants = std::collections::HashSet::new();
        candidates.retain(|&choice| {
            let lowered = Lowering::new(device_info(gpu), &self.kernels_with(choice)).lower(&plan);
            lowered.map(|it| variants.extend(it.all().map(|launch| launch.variant.clone()))).is_ok()
        });
        cache::load(gpu, &self.kernels.sources, variants).map(|_| candidates)
    }

    /// `None` if its bits differ after its last run.
    fn measure(&mut self, choice: Choice, seconds: f64) -> Result<Option<f64>> {
        let (iteration, kernels) = (self.iteration.clone(), self.kernels_with(choice));
        let Self { device, settings, input, expected, output, readback, .. } = self;
        let mut orthogonalizer =
            Orthogonalizer::with_kernels(device, iteration, kernels, settings.clone())?;
        device.fill(output.memory(), 0xff)?;
        let timing = time_for(device, seconds, || orthogonalizer.run(input, output))?;
        let results = [expected.memory(), output.memory()];
        let equal = readback.compare(results, output.byte_range(), |a, b| a == b)?;
        Ok(equal.then_some(timing.ms))
    }
}

/// The batches of these workloads and of a model's step, largest first. A table entry serves
/// batches down to half its size, so those are left out.
pub fn batches_to_tune(
    workloads: &[String],
    model: Option<Setup>,
    iteration: &Iteration,
    settings: &Settings,
) -> Result<Vec<BatchShape>> {
    let mut all = BTreeSet::new();
    for name in workloads {
        let shape = Workloads::get().batch(name)?;
        all.extend(plan_orthogonalize(shape, iteration, settings, [false; 2]).batches());
    }
    all.extend(model.map_or(Ok(Vec::new()), |setup| setup.batches())?);
    let mut kept: Vec<BatchShape> = Vec::new();
    for shape @ BatchShape { batch, rows, columns } in all.into_iter().rev() {
        let serves =
            |it: &BatchShape| (it.rows, it.columns) == (rows, columns) && it.batch <= 2 * batch;
        if !kept.iter().any(serves) {
            kept.push(shape);
        }
    }
    Ok(kept)
}
