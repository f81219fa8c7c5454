//! The table through which a run binds its slots. The layout is that of `cuda/bindings.cuh`.

use bytemuck::{Zeroable, cast_slice};

use super::decision::DecisionKernels;
use crate::backend::bindings::{Bindings, Workspace};
use crate::op::{BindingPointers, Role, Slot, StepOptions, StepScalars, Strides, View};
use crate::{DType, Device, Memory, Result};

/// State is always contiguous. A weight and its gradient can have strides, and so can a rank's block
/// within the whole tensor.
const STRIDES_A_TENSOR: usize = 3;

pub(crate) struct BindingTable {
    memory: Memory,
    /// The bytes where the views, the scalars, the options, the clip factors and the strides start.
    starts: [usize; 5],
    /// What was last written to the device.
    contents: Vec<u8>,
    /// Set if kernels change the table too. It is then written by a kernel.
    pub decision: Option<DecisionKernels>,
}

impl BindingTable {
    pub fn new(device: &Device, tensors: usize, clip_factors: usize) -> Result<Self> {
        let (starts, bytes) = Self::lay_out(tensors, clip_factors);
        Ok(Self { memory: device.allocate(bytes)?, starts, contents: Vec::new(), decision: None })
    }

    /// Where each part starts, and the bytes of the whole.
    pub fn lay_out(tensors: usize, clip_factors: usize) -> ([usize; 5], usize) {
        let scalars = (Slot::WORKSPACE_COUNT + tensors * Role::COUNT) * size_of::<View>();
        let options = scalars + tensors * size_of::<StepScalars>();
        let factors = options + tensors * size_of::<StepOptions>();
        let strides = (factors + clip_factors * size_of::<f32>()).next_multiple_of(8);
        let end = strides + tensors * STRIDES_A_TENSOR * size_of::<Strides>();
        ([0, scalars, options, factors, strides], end)
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    /// With the address of the options.
    pub fn pointers(&self) -> (BindingPointers, u64) {
        let [views, scalars, options, clip_factors, strides] =
            self.starts.map(|start| self.memory.address() + start as u64);
        (BindingPointers { views, scalars, clip_factors, strides }, options)
    }

    /// The upload is in stream order, so runs that are still queued keep the table they were given.
    pub fn bind(&mut self, bindings: &Bindings, workspace: &Workspace) -> Result<()> {
        let as_each_type = |address| {
            DType::ALL.iter().map(move |&dtype| View { address, dtype: dtype as u32, strides: 0 })
        };
        let mut views: Vec<View> =
            workspace.iter().map(Memory::address).flat_map(as_each_type).collect();
        let mut all_strides: Vec<Strides> = Vec::new();
        let mut add_strides = |shape: &[usize], strides: &[usize]| {
            let inside_out = |axes: &[usize]| {
                std::array::from_fn(|i| axes.iter().nth_back(i).map_or(1, |&n| n as u64))
            };
            all_strides.push(Strides { sizes: inside_out(shape), steps: inside_out(strides) });
            all_strides.len() as u32
        };
        views.extend(bindings.tensors.iter().flatten().map(|tensor| {
            let Some(tensor) = tensor else { return View::zeroed() };
            let strides = tensor.strides().map_or(0, |it| add_strides(tensor.shape(), it));
            View { address: tensor.address(), dtype: tensor.dtype() as u32, strides }
        }));
        let mut options = bindings.options.clone();
        for (own, block) in options.iter_mut().zip(&bindings.blocks) {
            let Some((block, shape)) = block else { continue };
            own.origin = block.whole_index(shape, 0) as u64;
            if !block.is_one_run(shape) {
                let step = |axis: usize| shape[axis + 1..].iter().product();
                own.strides =
                    add_strides(&block.shape(), &Vec::from_iter((0..shape.len()).map(step)));
            }
        }

        let parts: [&[u8]; 5] = [
            cast_slice(&views),
            cast_slice(&bindings.scalars),
            cast_slice(&options),
            cast_slice(&bindings.clip_factors),
            cast_slice(&all_strides),
        ];
        let mut contents = Vec::with_capacity(self.contents.len());
        for (start, part) in self.starts.into_iter().zip(parts) {
            contents.resize(start, 0);
            contents.extend_from_slice(part);
        }
        let held = std::mem::take(&mut self.contents);
        match &self.decision {
            // The `verdict` kernel marks a skipped step in the options, so they are always uploaded.
            // Unchanged scalars need not be: it overwrites the same fields in every step that is taken.
            Some(kernels) => {
                kernels.upload(&self.memory, &contents, &held[..held.len().min(self.starts[2])])?
            }
            None if contents != held => self.memory.device().write(&self.memory, 0, &contents)?,
            None => {}
        }
        self.contents = contents;
        Ok(())
    }
}
