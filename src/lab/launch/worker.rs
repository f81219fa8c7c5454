//! Runs one rank's share of a problem, through the public API.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;

use super::wholes::Wholes;
use crate::lab::model::{Array, Entry, Problem, RunResult, TensorState};
use crate::transport::Transport;
use crate::{
    Block, Device, Error, Group, Layout, Optimizer, Options, Outcome, Parameter, QkClip, Result,
    Settings, Tensor,
};

/// Connects this rank to a range of ranks that includes it.
pub(super) type Connect<'a> = &'a dyn Fn(Range<usize>) -> Result<Arc<dyn Transport>>;

/// Called on rank 0 when the steps are done, and before any rank writes to the checkpoint's folder.
pub(super) type BeforeSave<'a> = &'a (dyn Fn() -> Result<()> + Sync);

pub(super) struct RankWorker<'a> {
    rank: usize,
    wholes: &'a Wholes<'a>,
    problem: &'a Problem,
    device: Device,
    pub optimizer: Optimizer,
    /// Its stage's tensors, in the optimizer's order.
    held: Vec<(&'a Entry, Block, Tensor)>,
    /// Which of the problem's attention layers are in its stage.
    layers: Vec<usize>,
    guard: bool,
    transport: Option<Arc<dyn Transport>>,
}

impl<'a> RankWorker<'a> {
    pub fn new(
        wholes: &'a Wholes<'a>,
        layout: &Layout,
        settings: &Settings,
        rank: usize,
        device: Device,
        connect: Connect,
    ) -> Result<Self> {
        let problem = wholes.problem;
        let (size, placed) = (layout.stage_size(), problem.model.place(layout)?);
        let (stage, mut held) = (rank / size, Vec::new());
        let mut builder = Optimizer::builder(&device).settings(settings.clone()).trusting_kernels();
        let own = problem.model.tensors.iter().zip(&placed).filter(|it| it.1.stage == stage);
        let mut groups = own.into_group_map_by(|(entry, _)| entry.group);
        for (group, options) in problem.options().iter().enumerate() {
            let mut parameters = Vec::new();
            for (entry, placed) in groups.remove(&group).unwrap_or_default() {
                let block = placed.sharding.block(&entry.shape, rank % size)?;
                let weight = wholes.weight(entry, &block)?.upload(&device)?;
                let parameter = Parameter::new(&entry.name, &weight).route(entry.route.clone());
                parameters.push(parameter.sharded(&entry.shape, placed.sharding.clone()));
                held.push((entry, block, weight));
            }
            builder = builder.group(Group::new(options.clone(), parameters));
        }

        let mut layers = Vec::new();
        if let Some(clip) = &problem.clip {
            let names: HashSet<_> = held.iter().map(|(entry, ..)| &entry.name).collect();
            let holds = |name| names.contains(name);
            layers.extend((0..clip.layers.len()).filter(|&i| holds(&clip.layers[i].query.tensor)));
            let layers = layers.iter().map(|&layer| clip.layers[layer].clone()).collect();
            builder = builder.qk_clip(QkClip { layers, ..*clip });
        }
        let transport =
            (size > 1).then(|| connect(stage * size..(stage + 1) * size)).transpose()?;
        if let Some(transport) = &transport {
            builder = builder.transport(transport.clone());
        }
        if layout.stages() > 1 {
            builder = builder.guard_group(connect(0..layout.world_size())?);
        }
        let (optimizer, guard) = (builder.build()?, settings.guard);
        Ok(Self { rank, wholes, problem, device, optimizer, held, layers, guard, transport })
    }

    pub fn run(mut self, before_save: BeforeSave) -> Result<RunResult> {
        let (ledger, steps) = (self.optimizer.ledger(), self.problem.steps.len());
        if let Some(folder) = &self.problem.resume {
            self.optimizer.load(folder)?;
            self.set_options(self.problem.options())?;
        }
        let take = |step| Ok((self.step(step)?, self.optimizer.grad_norm()));
        let (skipped, grad_norms) = (0..steps).map(take).collect::<Result<_>>()?;
        self.optimizer.synchronize()?;
        let download = |(entry, _, weight): &(&Entry, Block, Tensor)| {
            let missing = || Error::tensor(&entry.name, "it has no state");
            let state = self.optimizer.state(&entry.name).ok_or_else(missing)?;
            let buffer = |(name, tensor): (&str, _)| Ok((name.into(), Array::download(tensor)?));
            let buffers = state.buffers().map(buffer).collect::<Result<_>>()?;
            let weight = Array::download(weight)?;
            Ok((entry.name.clone(), TensorState { weight, buffers, steps: state.steps }))
        };
        let tensors = self.held.iter().map(download).collect::<Result<_>>()?;
        let product_kernels = self.optimizer.product_kernels();
        let registration = self.transport.as_ref().and_then(|transport| transport.registration());
        let result =
            RunResult { tensors, skipped, grad_norms, product_kernels, ledger, registration };
        if let Some((folder, extra)) = &self.problem.save {
            // A run that has diverged must not replace a good checkpoint.
            if self.guard {
                result.check_finite(self.problem)?;
            }
            if self.rank == 0 {
                before_save()?;
            }
            self.optimizer.save_with(folder, extra.as_deref())?;
        }
        Ok(result)
    }

    fn set_options(&mut self, groups: &[Options]) -> Result<()> {
        let mut groups = groups.iter().cloned().enumerate();
        groups.try_for_each(|(group, options)| self.optimizer.set_options(group, options))
    }

    /// Returns the tensor that made the guard skip it, if one did.
    fn step(&mut self, number: usize) -> Result<Option<String>> {
        let step = &self.problem.steps[number];
        self.set_options(&step.options)?;
        step.offload.map_or(Ok(()), |offload| self.optimizer.set_offload(offload))?;
        let upload = |(entry, block, _): &(&Entry, Block, Tensor)| {
            let own = self.wholes.gradient(number, entry, block)?;
            own.map(|own| own.upload(&self.device)).transpose()
        };
        let gradients = self.held.iter().map(upload).collect::<Result<Vec<_>>>()?;
        let gradients: Vec<Option<&Tensor>> = gradients.iter().map(Option::as_ref).collect();
        let outcome = match &step.logits {
            None => self.optimizer.step(&gradients)?,
            Some(logits) => {
                let own: Vec<&[f32]> =
                    self.layers.iter().map(|&layer| logits[layer].as_slice()).collect();
                self.optimizer.step_and_clip(&gradients, &own)?
            }
        };
        Ok(match outcome {
            Outcome::Stepped => None,
            Outcome::Skipped { tensor } => Some(tensor),
        })
    }
}

/// Gives a rank its own stream, and its own order of execution if that is shuffled.
pub(super) fn device_of_rank(device: &Device, rank: usize) -> Result<Device> {
    let mut own = device.fork(false)?;
    own.order_seed = device.order_seed.map(|seed| seed.wrapping_add(rank as u64));
    Ok(own)
}
