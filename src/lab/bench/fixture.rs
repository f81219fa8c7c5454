//! One rank's share of a model, alone on a device, with random weights and gradients.

use std::collections::HashMap;
use std::sync::Arc;

use crate::lab::model::{Array, Model};
use crate::transport::{Exchange, Transport};
use crate::{
    Device, Error, Group, Layout, Ledger, Optimizer, Options, Outcome, Parameter, Result, Settings,
    Tensor,
};

/// Stands in for the other ranks. Each appears to send what this rank sends, so agreement checks
/// pass and matrices hold realistic values. Only the timing is meaningful.
struct EchoTransport {
    rank: usize,
    world_size: usize,
}

impl Transport for EchoTransport {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn all_to_all(&self, Exchange { device, memory, sends, receives }: &Exchange) -> Result<()> {
        let Some(sent) = sends.iter().map(|send| &send.bytes).max_by_key(|bytes| bytes.len())
        else {
            return Ok(());
        };
        receives.iter().try_for_each(|receive| {
            let len = receive.bytes.len().min(sent.len());
            device.copy(memory, receive.bytes.start, memory, sent.start..sent.start + len)
        })
    }
}

pub struct BenchFixture {
    pub device: Device,
    layout: Layout,
    rank: usize,
    parameters: Vec<Parameter>,
    pub(super) gradients: Vec<Tensor>,
}

impl BenchFixture {
    pub fn new(device: &Device, model: &Model, layout: &Layout, rank: usize) -> Result<Self> {
        let (size, mut parameters, mut gradients) = (layout.stage_size(), Vec::new(), Vec::new());
        // Making a billion random numbers takes longer than the measurement, so blocks that are
        // alike get copies of the same ones.
        let mut made = HashMap::new();
        let seeded = (0..).step_by(2).zip(&model.tensors);
        for ((seed, entry), placed) in seeded.zip(model.place(layout)?) {
            if placed.stage == rank / size {
                let shape = placed.sharding.block(&entry.shape, rank % size)?.shape();
                let noise = |seed, deviation| Array::noise(entry.dtype, &shape, seed, deviation);
                let (weight, gradient) = made
                    .entry((entry.dtype, shape.clone()))
                    .or_insert_with(|| (noise(seed, 0.02), noise(seed + 1, 1.0)));
                let parameter =
                    Parameter::new(&entry.name, &weight.upload(device)?).route(entry.route.clone());
                parameters.push(parameter.sharded(&entry.shape, placed.sharding));
                gradients.push(gradient.upload(device)?);
            }
        }
        Ok(Self { device: device.clone(), layout: layout.clone(), rank, parameters, gradients })
    }

    /// The whole model on one rank.
    pub fn whole(device: &Device, model: &Model) -> Result<Self> {
        Self::new(device, model, &"single".parse()?, 0)
    }

    pub fn optimizer(&self, options: &Options, settings: &Settings) -> Result<Optimizer> {
        let echo = |world_size| EchoTransport { rank: self.rank % world_size, world_size };
        let sizes = [self.layout.stage_size(), self.layout.world_size()];
        let transports = sizes.map(|size| Arc::new(echo(size)) as _);
        self.optimizer_over(transports, options, settings)
    }

    /// With a transport to its stage's ranks, and one to all.
    pub(super) fn optimizer_over(
        &self,
        [stage, all]: [Arc<dyn Transport>; 2],
        options: &Options,
        settings: &Settings,
    ) -> Result<Optimizer> {
        let mut builder = Optimizer::builder(&self.device).transport(stage);
        if self.layout.stages() > 1 {
            builder = builder.guard_group(all);
        }
        let group = Group::new(options.clone(), self.parameters.clone());
        builder.settings(settings.clone()).group(group).build()
    }

    pub fn step(&self, optimizer: &mut Optimizer) -> Result<()> {
        match optimizer.step(&self.gradients.iter().map(Some).collect::<Vec<_>>())? {
            Outcome::Stepped => Ok(()),
            Outcome::Skipped { tensor } => Err(Error::tensor(&tensor, "the guard skipped a step")),
        }
    }

    /// The device memory that is in use, by the driver's count. That includes other processes'.
    pub fn driver_bytes(&self) -> Result<usize> {
        let needs_gpu = || Error::option("backend", "this measurement needs cuda");
        let gpu = self.device.gpu().ok_or_else(needs_gpu)?;
        self.device.synchronize()?;
        gpu.memory_bytes().map(|(free, total)| total - free)
    }

    /// An optimizer's ledger after a step, and what it adds to the driver's count. Another is built
    /// and dropped first, so that the fixed cost of loading the kernels is not counted.
    pub fn memory(&self, options: &Options, settings: &Settings) -> Result<(Ledger, usize)> {
        self.step(&mut self.optimizer(options, settings)?)?;
        let before = self.driver_bytes()?;
        let mut optimizer = self.optimizer(options, settings)?;
        self.step(&mut optimizer)?;
        Ok((optimizer.ledger(), self.driver_bytes()?.saturating_sub(before)))
    }
}
