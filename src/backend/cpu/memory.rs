//! A run's memory, as the operations' CPU bodies see it.

use crate::backend::bindings::Bound;
use crate::op::{Arena, Host, Place, Slot, Span, StepOptions, StepScalars};
use crate::{DType, Error, Result, Tensor, TensorCore};

impl Bound<'_> {
    fn tensor(&self, slot: Slot) -> Result<Tensor> {
        match slot {
            Slot::Tensor(tensor, role) => self.bindings.get(tensor, role).cloned(),
            Slot::Workspace(arena, dtype) => Tensor::flat(&self.workspace[arena as usize], dtype),
        }
    }
}

impl Host for Bound<'_> {
    fn tensor_core(&self) -> TensorCore {
        self.device.emulated
    }

    fn scalars(&self, tensor: usize) -> StepScalars {
        self.bindings.scalars[tensor]
    }

    fn options(&self, tensor: usize) -> StepOptions {
        self.bindings.options[tensor]
    }

    fn positions(&self, span: &Span) -> Vec<usize> {
        match self.bindings.blocks[span.tensor] {
            Some((block, shape)) => block.runs(shape, span.elements.clone()).flatten().collect(),
            None => span.elements.clone().collect(),
        }
    }

    fn clip_factor(&self, index: usize) -> f32 {
        self.bindings.clip_factors[index]
    }

    fn dtype(&self, place: Place) -> Option<DType> {
        self.tensor(place.slot).ok().map(|tensor| tensor.dtype())
    }

    fn load(&self, place: Place, count: usize) -> Result<Vec<f32>> {
        let (tensor, mut values) = (self.tensor(place.slot)?, Vec::with_capacity(count));
        place.runs(count).try_for_each(|run| tensor.load(run, &mut values)).map(|()| values)
    }

    fn store(&self, place: Place, values: &[f32]) -> Result<()> {
        let (tensor, mut done) = (self.tensor(place.slot)?, 0);
        place.runs(values.len()).try_for_each(|run| {
            done += run.len();
            tensor.store(run.start, &values[done - run.len()..done])
        })
    }

    fn read_scratch(&self, start: usize, len: usize) -> Result<Vec<u8>> {
        self.workspace[Arena::Scratch as usize].with_host(start..start + len, <[u8]>::to_vec)
    }

    fn write_scratch(&self, start: usize, bytes: &[u8]) -> Result<()> {
        let scratch = &self.workspace[Arena::Scratch as usize];
        scratch.device().write(scratch, start, bytes)
    }

    fn refuse(&self, tensor: usize) -> Result<()> {
        let verdict = self.verdict.ok_or_else(|| Error::Plan("the guard has no verdict".into()))?;
        verdict.with_host_mut(0..4, |word| {
            let earlier = u32::from_le_bytes(bytemuck::pod_read_unaligned(word));
            word.copy_from_slice(&earlier.min(tensor as u32).to_le_bytes());
        })
    }
}
