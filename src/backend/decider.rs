//! Keeps a step's verdict, counts, rates and clip factors on the device, so that the host need not wait.

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};

use super::cuda::DecisionKernels;
use super::engine::{Engine, Run};
use crate::op::*;
use crate::transport::ProcessGroup;
use crate::{DType, Device, Error, Memory, Result, Tensor};

/// What QK-clip needs beside the logits. The fields are those of [`Decision`].
#[derive(Default)]
pub(crate) struct ClipTables {
    pub logit_tensors: Vec<u32>,
    pub rules: Vec<ClipRule>,
    pub logits: Vec<u32>,
    pub threshold: f64,
}

/// The lists of a [`Decision`], under the same names.
pub(crate) struct Decider {
    device: Device,
    /// `None` on the CPU.
    kernels: Option<DecisionKernels>,
    ballots: List<Ballot>,
    status: List<Status>,
    fault: Memory,
    steps: List<u64>,
    tensors: List<TensorRates>,
    /// What was last written there.
    last_tensors: Vec<TensorRates>,
    rates: List<f64>,
    logits: List<f32>,
    logit_tensors: List<u32>,
    clip_rules: List<ClipRule>,
    clip_logits: List<u32>,
    clip_threshold: f64,
}

/// Values on the device.
struct List<T> {
    memory: Memory,
    len: usize,
    of: std::marker::PhantomData<T>,
}

impl<T: Pod> List<T> {
    fn of(device: &Device, values: &[T]) -> Result<Self> {
        let memory = device.allocate(size_of_val(values).max(1))?;
        let list = Self { memory, len: values.len(), of: std::marker::PhantomData };
        list.write(0, values).map(|()| list)
    }

    fn zeros(device: &Device, len: usize) -> Result<Self> {
        Self::of(device, &vec![T::zeroed(); len])
    }

    /// This waits for the device.
    fn read(&self) -> Result<Vec<T>> {
        let bytes = self.memory.device().read(&self.memory, 0..self.len * size_of::<T>())?;
        Ok(bytemuck::pod_collect_to_vec(&bytes))
    }

    fn write(&self, first: usize, values: &[T]) -> Result<()> {
        self.memory.device().write(&self.memory, first * size_of::<T>(), cast_slice(values))
    }

    /// Its bytes, as if they were f32.
    fn as_tensor(&self) -> Result<Tensor> {
        let len = self.len * size_of::<T>() / size_of::<f32>();
        Tensor::view(&self.memory, DType::F32, 0, &[len], None)
    }
}

impl Decider {
    /// Call it before the engine prepares any plan.
    pub fn new(
        engine: &mut Engine,
        [ranks, tensors, groups]: [usize; 3],
        clip: ClipTables,
    ) -> Result<Self> {
        let (device, sources) = (&engine.device, &engine.kernels.sources);
        if let Some(folder) = sources.folder.as_ref().filter(|_| !sources.has(VERDICT)) {
            let advice = "export the kernels to a new folder, and make your edits there";
            return Err(Error::file(folder, format!("it is older than capturable; {advice}")));
        }
        let kernels = device.stream().map(|it| DecisionKernels::load(it, sources)).transpose()?;
        engine.cuda.iter_mut().for_each(|runner| runner.table.decision = kernels.clone());
        let fault = device.allocate_pinned(size_of::<u32>())?;
        device.fill(&fault, 0)?;
        // Freeing pinned memory waits for the GPU, which would end any capture that is under way then.
        std::mem::forget(kernels.is_some().then(|| fault.clone()));
        Ok(Self {
            device: device.clone(),
            kernels,
            ballots: List::zeros(device, ranks)?,
            status: List::of(device, &[Status { verdict: NO_BAD_TENSOR, ..Zeroable::zeroed() }])?,
            fault,
            steps: List::zeros(device, tensors)?,
            tensors: List::zeros(device, tensors)?,
            last_tensors: Vec::new(),
            rates: List::zeros(device, groups)?,
            logits: List::zeros(device, clip.logit_tensors.len())?,
            logit_tensors: List::of(device, &clip.logit_tensors)?,
            clip_rules: List::of(device, &clip.rules)?,
            clip_logits: List::of(device, &clip.logits)?,
            clip_threshold: clip.threshold,
        })
    }

    /// Each group's rate, which is an f64, the logits, and the status, which starts with the norm.
    pub fn shared(&self) -> Result<[Tensor; 3]> {
        Ok([self.rates.as_tensor()?, self.logits.as_tensor()?, self.status.as_tensor()?])
    }

    pub fn bytes(&self) -> usize {
        let own = [&self.ballots.memory, &self.status.memory, &self.steps.memory];
        let given = [&self.tensors.memory, &self.rates.memory, &self.logits.memory];
        let clip = [&self.logit_tensors.memory, &self.clip_rules.memory, &self.clip_logits.memory];
        [own, given, clip].as_flattened().iter().map(|memory| memory.len()).sum()
    }

    /// Runs the guard, and sends this rank's ballot to the others.
    pub fn vote(
        &mut self,
        (run, world): (&Run, &ProcessGroup),
        tensors: &[TensorRates],
        digest: u64,
        clips: bool,
    ) -> Result<()> {
        let held = std::mem::take(&mut self.last_tensors);
        self.upload(&self.tensors.memory, cast_slice(tensors), cast_slice(&held))?;
        self.last_tensors = tensors.into();
        let blank = Ballot { verdict: NO_BAD_TENSOR, digest, ..Zeroable::zeroed() };
        self.upload(&self.ballots.memory, bytes_of(&blank), &[])?;
        run.guard(&self.ballots.memory)?;
        match &self.kernels {
            Some(kernels) => kernels.ballot(&self.parameter(run, clips))?,
            None => self.complete_on_cpu(run, tensors, clips)?,
        }
        world.spread(&self.ballots.memory, size_of::<Ballot>())
    }

    /// Stands in for [`Self::vote`] on a rank that cannot step. Waits to see whether all are such.
    pub fn refuse(&self, world: &ProcessGroup) -> Result<bool> {
        let fault = Fault::Refusal as u32;
        let ballot = Ballot { verdict: NO_BAD_TENSOR, fault, ..Zeroable::zeroed() };
        self.ballots.write(0, &[ballot])?;
        world.spread(&self.ballots.memory, size_of::<Ballot>())?;
        Ok(self.ballots.read()?.iter().all(|other| other.fault == fault))
    }

    /// Waits for the ballots, and says whether they have no fault.
    pub fn is_faultless(&self) -> Result<bool> {
        Ok(Tally::of(&self.ballots.read()?).fault == 0)
    }

    /// Counts the step, and gives the run its numbers.
    pub fn decide(&self, run: &mut Run, clips: bool) -> Result<()> {
        match &self.kernels {
            Some(kernels) => kernels.verdict(&self.parameter(run, clips)),
            None => self.decide_on_cpu(run, clips),
        }
    }

    /// A fault of any step that the device has come to. The host does not wait.
    pub fn fault(&self) -> Result<Option<Fault>> {
        self.fault.peek().map(Fault::from_repr)
    }

    /// This waits for the device.
    pub fn forget_fault(&self) -> Result<()> {
        self.device.fill(&self.fault, 0)
    }

    /// Waits for the status and each tensor's count.
    pub fn read(&self) -> Result<(Status, Vec<u64>)> {
        Ok((self.status.read()?[0], self.steps.read()?))
    }

    pub fn set_steps(&self, tensor: usize, steps: u64) -> Result<()> {
        self.steps.write(tensor, &[steps])
    }

    fn upload(&self, memory: &Memory, bytes: &[u8], held: &[u8]) -> Result<()> {
        match &self.kernels {
            Some(kernels) => kernels.upload(memory, bytes, held),
            None => self.device.write(memory, 0, bytes),
        }
    }

    fn parameter(&self, run: &Run, clips: bool) -> Decision {
        let table = run.engine.cuda.as_ref().map(|runner| runner.table.pointers());
        let (bindings, options) = table.unwrap_or((Zeroable::zeroed(), 0));
        let (scratch, has_squares) = (run.engine.arena(Arena::Scratch), has_squares(run));
        Decision {
            ballots: self.ballots.memory.address(),
            status: self.status.memory.address(),
            fault: self.fault.address(),
            steps: self.steps.memory.address(),
            tensors: self.tensors.memory.address(),
            scalars: bindings.scalars,
            options,
            rates: self.rates.memory.address(),
            squares: if has_squares { scratch.address() } else { 0 },
            logits: self.logits.memory.address(),
            logit_tensors: self.logit_tensors.memory.address(),
            clip_rules: self.clip_rules.memory.address(),
            clip_logits: self.clip_logits.memory.address(),
            clip_factors: bindings.clip_factors,
            clip_threshold: self.clip_threshold,
            ranks: self.ballots.len as u32,
            tensor_count: self.tensors.len as u32,
            logit_count: if clips { self.logits.len as u32 } else { 0 },
            clip_count: if clips { self.clip_rules.len as u32 } else { 0 },
        }
    }

    fn complete_on_cpu(&self, run: &Run, tensors: &[TensorRates], clips: bool) -> Result<()> {
        let mut ballot = self.ballots.read()?[0];
        if has_squares(run) {
            let bytes = self.device.read(run.engine.arena(Arena::Scratch), 0..SquareSum::BYTES)?;
            ballot.squares = bytemuck::pod_read_unaligned(&bytes);
        }
        let logits = self.logits.read()?.into_iter().zip(self.logit_tensors.read()?);
        ballot.complete(tensors, &self.rates.read()?, logits.filter(|_| clips));
        self.ballots.write(0, &[ballot])
    }

    fn decide_on_cpu(&self, run: &mut Run, clips: bool) -> Result<()> {
        let (tally, rates) = (Tally::of(&self.ballots.read()?), self.rates.read()?);
        self.status.write(0, &[tally.status_after(self.status.read()?[0])])?;
        if tally.fault != 0 {
            self.device.write(&self.fault, 0, bytes_of(&tally.fault))?;
        }
        let (mut steps, bindings) = (self.steps.read()?, &mut run.bindings);
        let numbers = itertools::izip!(&mut steps, &mut bindings.scalars, &mut bindings.options);
        for (own, (steps, scalars, options)) in self.tensors.read()?.iter().zip(numbers) {
            tally.apply((own, &rates), steps, scalars, options);
        }
        let (logits, listed) = (self.logits.read()?, self.clip_logits.read()?);
        let factor = |rule: &ClipRule| {
            let own = listed[rule.first as usize..][..rule.count as usize].iter();
            let own = own.map(|&index| logits[index as usize]);
            crate::model::qk_clip_factor(own, self.clip_threshold, rule.is_whole != 0)
        };
        bindings.clip_factors =
            self.clip_rules.read()?.iter().filter(|_| clips).map(factor).collect();
        self.steps.write(0, &steps)
    }
}

fn has_squares(run: &Run) -> bool {
    !run.plan().grad_norm.is_empty()
}
