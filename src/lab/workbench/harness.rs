//! One set of kernels, with a copy of everything that they work on.

use std::collections::BTreeMap;

use super::test_plan::{CLIP_FACTOR, TestPlan};
use crate::inspect::{
    Arena, Bindings, Engine, KernelConfig, NO_BAD_TENSOR, Place, Plan, Program, Role, Run, Slot,
};
use crate::{Device, Memory, Result, Tensor};

pub(super) struct KernelHarness<'a> {
    test: &'a TestPlan,
    pub engine: Engine,
    tensors: Vec<BTreeMap<Role, Tensor>>,
    verdict: Memory,
}

impl<'a> KernelHarness<'a> {
    /// Starts from the test plan's values, or from a copy of those in `like`.
    pub fn new(
        device: &Device,
        test: &'a TestPlan,
        kernels: &KernelConfig,
        like: Option<&Self>,
    ) -> Result<Self> {
        let buffer = |tensor: usize, role| match like.map(|like| &like.tensors[tensor][&role]) {
            None => test.buffer(tensor, role).upload(device),
            Some(like) => Tensor::zeros(device, like.dtype(), like.shape()),
        };
        let buffers = |tensor| {
            test.roles(tensor).into_keys().map(|role| Ok((role, buffer(tensor, role)?))).collect()
        };
        let tensors = (0..test.tensors.len()).map(buffers).collect::<Result<Vec<_>>>()?;
        let mut engine = Engine::new(device, kernels.clone(), tensors.len(), 1)?;
        engine.prepare(test.plan.clone())?;
        device.fill(engine.arena(Arena::Scratch), 0xff)?;
        let harness = Self { test, engine, tensors, verdict: device.allocate(4)? };
        like.map_or(Ok(()), |like| harness.copy_from(like)).map(|()| harness)
    }

    fn memories(&self) -> impl Iterator<Item = &Memory> {
        let tensors = self.tensors.iter().flat_map(BTreeMap::values).map(Tensor::memory);
        tensors.chain([self.engine.arena(Arena::Scratch)])
    }

    pub fn copy_from(&self, other: &Self) -> Result<()> {
        let mut pairs = self.memories().zip(other.memories());
        pairs.try_for_each(|(own, other)| self.engine.device.copy(own, 0, other, 0..other.len()))
    }

    fn with_run(
        &mut self,
        program: &Program,
        work: impl FnOnce(Run, &Memory) -> Result<()>,
    ) -> Result<()> {
        let mut bindings = Bindings::default();
        bindings.clip_factors.push(CLIP_FACTOR);
        for (tensor, buffers) in self.tensors.iter().enumerate() {
            bindings.push(buffers.iter().map(|(&role, it)| (role, it)), self.test.scalars(tensor));
        }
        work(self.engine.bind(program, bindings)?, &self.verdict)
    }

    pub fn run(&mut self, plan: Plan) -> Result<()> {
        let program = self.engine.prepare(plan)?;
        self.with_run(&program, |run, _| run.execute(None))?;
        self.engine.device.synchronize()
    }

    /// Launches the guard and then the operations, without waiting for them.
    pub fn issue(&mut self, program: &Program) -> Result<()> {
        self.with_run(program, |run, verdict| run.guard(verdict).and_then(|()| run.execute(None)))
    }

    /// The tensor that the guard names, while one gradient has this value at this element.
    pub fn guard_with(&mut self, tensor: usize, element: usize, value: f32) -> Result<Option<u32>> {
        let gradient = self.tensor(Slot::Tensor(tensor, Role::Gradient))?;
        let (device, usual) =
            (self.engine.device.clone(), gradient.read_run(element..element + 1)?);
        gradient.write_run(element, &value.to_le_bytes())?;
        device.write(&self.verdict, 0, &NO_BAD_TENSOR.to_le_bytes())?;
        let program = self.engine.prepare(self.test.subplan(0..0))?;
        self.issue(&program)?;
        gradient.write_run(element, &usual)?;
        let verdict: u32 = bytemuck::pod_read_unaligned(&device.read(&self.verdict, 0..4)?);
        Ok(Some(verdict).filter(|&verdict| verdict != NO_BAD_TENSOR))
    }

    /// The whole slot, as a vector.
    pub fn tensor(&self, slot: Slot) -> Result<Tensor> {
        match slot {
            Slot::Workspace(arena, dtype) => Tensor::flat(self.engine.arena(arena), dtype),
            Slot::Tensor(tensor, role) => Ok(self.tensors[tensor][&role].clone()),
        }
    }

    /// The first `count` elements of a place.
    pub fn values(&self, place: Place, count: usize) -> Result<Vec<f64>> {
        let (tensor, end) =
            (self.tensor(place.slot)?, place.runs(count).last().map_or(place.start, |run| run.end));
        let all = tensor.dtype().to_values(&tensor.read_run(place.start..end)?);
        let runs =
            place.runs(count).flat_map(|run| &all[run.start - place.start..run.end - place.start]);
        Ok(runs.map(|&value| value.into()).collect())
    }

    /// Sums of squares, from this byte of the scratch on.
    pub fn sums(&self, start: usize, count: usize) -> Result<Vec<f64>> {
        let scratch = self.engine.arena(Arena::Scratch);
        let bytes = self.engine.device.read(scratch, start..start + 8 * count)?;
        Ok(bytemuck::pod_collect_to_vec(&bytes))
    }
}
