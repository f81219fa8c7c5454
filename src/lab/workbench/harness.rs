//! One set of kernels, with a copy of everything that they work on.

use super::test_plan::{CLIP_FACTOR, TestPlan};
use crate::backend::{Bindings, Engine, NO_BAD_TENSOR, Program, Run};
use crate::kernel::Kit;
use crate::plan::{Arena, Place, Plan, Role, Slot};
use crate::{DType, Device, Error, Memory, Result, Tensor};

pub(super) struct KernelHarness<'a> {
    test: &'a TestPlan,
    pub engine: Engine,
    tensors: Vec<[Option<Tensor>; Role::COUNT]>,
    verdict: Memory,
}

impl<'a> KernelHarness<'a> {
    /// Starts from the test plan's values, or from a copy of those in `like`.
    pub fn new(
        device: &Device,
        test: &'a TestPlan,
        kit: &Kit,
        like: Option<&Self>,
    ) -> Result<Self> {
        let mut tensors = vec![[const { None }; Role::COUNT]; test.rates.len()];
        for (tensor, role) in ndarray::indices((tensors.len(), Role::COUNT)) {
            tensors[tensor][role] = match like {
                None => test.buffer(tensor, role).map(|array| array.upload(device)),
                Some(like) => like.tensors[tensor][role]
                    .as_ref()
                    .map(|t| Tensor::zeros(device, t.dtype(), t.shape())),
            }
            .transpose()?;
        }
        let mut engine = Engine::new(device, kit.clone(), tensors.len(), 1)?;
        engine.prepare(test.plan.clone())?;
        device.fill(engine.arena(Arena::Scratch), 0xff)?;
        let harness = Self { test, engine, tensors, verdict: device.allocate(4)? };
        like.map_or(Ok(()), |like| harness.copy_from(like)).map(|()| harness)
    }

    fn memories(&self) -> impl Iterator<Item = &Memory> {
        let tensors = self.tensors.iter().flatten().flatten().map(Tensor::memory);
        tensors.chain([self.engine.arena(Arena::Scratch)])
    }

    pub fn copy_from(&self, other: &Self) -> Result<()> {
        let mut pairs = self.memories().zip(other.memories());
        pairs.try_for_each(|(own, other)| self.engine.device().copy(own, 0, other, 0..other.len()))
    }

    fn with_run(
        &mut self,
        program: &Program,
        work: impl FnOnce(Run, &Memory) -> Result<()>,
    ) -> Result<()> {
        let tensors =
            self.tensors.iter().map(|buffers| buffers.each_ref().map(Option::as_ref)).collect();
        let (rates, clip_factors) = (self.test.rates.clone(), vec![CLIP_FACTOR]);
        let bindings = Bindings { tensors, rates, clip_factors, pinned: None };
        work(self.engine.bind(program, &bindings)?, &self.verdict)
    }

    pub fn run(&mut self, plan: Plan) -> Result<()> {
        let program = self.engine.prepare(plan)?;
        self.with_run(&program, |run, _| run.execute(None))?;
        self.engine.device().synchronize()
    }

    /// Launches the guard and then the operations, without waiting for them.
    pub fn issue(&mut self, program: &Program) -> Result<()> {
        self.with_run(program, |run, verdict| run.guard(verdict).and_then(|()| run.execute(None)))
    }

    /// The tensor that the guard names, while one gradient has this value at this element.
    pub fn guard_with(&mut self, tensor: usize, element: usize, value: f32) -> Result<Option<u32>> {
        let gradient = self.tensor(Slot::Tensor(tensor, Role::Gradient))?;
        let (device, usual) =
            (self.engine.device().clone(), gradient.read_run(element..element + 1)?);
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
        let whole = |memory: &Memory, dtype: DType| {
            Tensor::view(memory, dtype, 0, &[memory.len() / dtype.bytes()], None)
        };
        match slot {
            Slot::Workspace(arena, dtype) => whole(self.engine.arena(arena), dtype),
            Slot::Tensor(tensor, role) => self.tensors[tensor][role as usize]
                .clone()
                .ok_or_else(|| Error::Plan(format!("there is no {slot:?}"))),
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
        let bytes = self.engine.device().read(scratch, start..start + 8 * count)?;
        Ok(bytemuck::pod_collect_to_vec(&bytes))
    }
}
