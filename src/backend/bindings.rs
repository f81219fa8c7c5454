//! What changes from run to run without a new plan: addresses, strides, scalars and clip factors.

use bytemuck::Zeroable;

use crate::op::{Arena, Role, StepOptions, StepScalars, Work};
use crate::{Block, Device, Error, Memory, Result, Tensor};

/// Each [`Arena`].
pub(super) type Workspace = [Memory; Arena::COUNT];

/// Runs an operation that is not a kernel, on a stream. Both backends do that alike.
pub(super) type Mover<'a> = &'a dyn Fn(&Device, &Work) -> Result<()>;

/// All the memory of one run.
pub(super) struct Bound<'a> {
    pub device: &'a Device,
    pub bindings: &'a Bindings<'a>,
    pub workspace: &'a Workspace,
    /// Only while the guard runs.
    pub verdict: Option<&'a Memory>,
}

#[derive(Default)]
pub(crate) struct Bindings<'a> {
    /// For each tensor, its buffers by [`Role::index`].
    pub(super) tensors: Vec<[Option<&'a Tensor>; Role::COUNT]>,
    pub(super) scalars: Vec<StepScalars>,
    pub options: Vec<StepOptions>,
    /// Each tensor's block and whole shape, unless the rank has all of it or none.
    pub(super) blocks: Vec<Option<(&'a Block, &'a [usize])>>,
    pub clip_factors: Vec<f32>,
    /// The pool of offloaded state.
    pub pinned: Option<&'a Memory>,
}

impl<'a> Bindings<'a> {
    pub fn with_capacity(tensors: usize) -> Self {
        Self {
            tensors: Vec::with_capacity(tensors),
            scalars: Vec::with_capacity(tensors),
            options: Vec::with_capacity(tensors),
            blocks: Vec::with_capacity(tensors),
            ..Self::default()
        }
    }

    /// For a plan that reads tensor 0's gradient slot and writes its weight slot.
    pub fn input_and_output(input: &'a Tensor, output: &'a Tensor) -> Self {
        let (mut bindings, roles) = (Self::default(), [Role::Weight, Role::Gradient]);
        bindings.push(roles.into_iter().zip([output, input]), Zeroable::zeroed());
        bindings
    }

    /// Binds the next tensor.
    pub fn push(
        &mut self,
        buffers: impl Iterator<Item = (Role, &'a Tensor)>,
        scalars: StepScalars,
    ) {
        let mut slots = [None; Role::COUNT];
        buffers.for_each(|(role, buffer)| slots[role.index()] = Some(buffer));
        self.tensors.push(slots);
        self.scalars.push(scalars);
        self.options.push(StepOptions::default());
        self.blocks.push(None);
    }

    /// Says more of the tensor that was bound last.
    pub fn describe(&mut self, options: StepOptions, block: Option<(&'a Block, &'a [usize])>) {
        if let Some(last) = self.options.last_mut().zip(self.blocks.last_mut()) {
            (*last.0, *last.1) = (options, block);
        }
    }

    pub(super) fn get(&self, tensor: usize, role: Role) -> Result<&'a Tensor> {
        let bound = self.tensors.get(tensor).and_then(|buffers| buffers[role.index()]);
        bound.ok_or_else(|| Error::Plan(format!("tensor {tensor} has no {role:?}")))
    }

    pub(super) fn memories(&self) -> impl Iterator<Item = &'a Memory> {
        self.tensors.iter().flatten().flatten().map(|tensor| tensor.memory()).chain(self.pinned)
    }
}
