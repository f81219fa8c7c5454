//! What changes from run to run without a new plan: addresses, strides, rates and clip factors.

use bytemuck::{Pod, Zeroable};

use crate::plan::Role;
use crate::{Error, Memory, Result, Tensor};

/// One tensor's numbers for one step. The layout is that of `cuda/elementwise.cuh`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Rates {
    /// For AdamW, already divided by the first bias correction.
    pub lr: f64,
    pub decay: f32,
    pub guard_limit: f32,
    pub mu: f32,
    pub gain: f32,
    pub nesterov: u32,
    pub beta2: f32,
    pub gain2: f32,
    pub correction: f32,
    pub eps: f32,
    pub unused: u32,
}

#[derive(Default)]
pub(crate) struct Bindings<'a> {
    /// For each tensor, its buffers in the order of [`Role`].
    pub tensors: Vec<[Option<&'a Tensor>; Role::COUNT]>,
    pub rates: Vec<Rates>,
    pub clip_factors: Vec<f32>,
    /// The pool of offloaded state.
    pub pinned: Option<&'a Memory>,
}

impl<'a> Bindings<'a> {
    /// For a plan that reads tensor 0's gradient slot and writes its weight slot.
    pub fn input_and_output(input: &'a Tensor, output: &'a Tensor) -> Self {
        let tensors = vec![[Some(output), Some(input), None, None, None]];
        Self { tensors, rates: vec![Rates::default()], ..Self::default() }
    }

    pub fn get(&self, tensor: usize, role: Role) -> Result<&'a Tensor> {
        let bound = self.tensors.get(tensor).and_then(|buffers| buffers[role as usize]);
        bound.ok_or_else(|| Error::Plan(format!("tensor {tensor} has no {role:?}")))
    }
}
