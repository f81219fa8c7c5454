//! The table through which a run binds its slots. The layout is that of `cuda/bindings.cuh`.

use bytemuck::{Zeroable, cast_slice};

use crate::backend::bindings::{Bindings, Workspace};
use crate::op::{BindingPointers, Role, Slot, StepScalars, Strides, View};
use crate::{DType, Device, Memory, Result};

/// State is always contiguous, so only a weight and its gradient can have strides.
const STRIDED_ROLES: usize = 2;

pub(crate) struct BindingTable {
    memory: Memory,
    /// The bytes where the views, the scalars, the clip factors and the strides start.
    starts: [usize; 4],
    /// What the device has now.
    contents: Vec<u8>,
}

impl BindingTable {
    pub fn new(device: &Device, tensors: usize, clip_factors: usize) -> Result<Self> {
        let (starts, bytes) = Self::lay_out(tensors, clip_factors);
        Ok(Self { memory: device.allocate(bytes)?, starts, contents: Vec::new() })
    }

    /// Where each part starts, and the bytes of the whole.
    pub fn lay_out(tensors: usize, clip_factors: usize) -> ([usize; 4], usize) {
        let scalars = (Slot::WORKSPACE_COUNT + tensors * Role::COUNT) * size_of::<View>();
        let factors = scalars + tensors * size_of::<StepScalars>();
        let strides = (factors + clip_factors * size_of::<f32>()).next_multiple_of(8);
        ([0, scalars, factors, strides], strides + tensors * STRIDED_ROLES * size_of::<Strides>())
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    pub fn pointers(&self) -> BindingPointers {
        let [views, scalars, clip_factors, strides] =
            self.starts.map(|start| self.memory.address() + start as u64);
        BindingPointers { views, scalars, clip_factors, strides }
    }

    /// The upload is in stream order, so runs that are still queued keep the table they were given.
    pub fn bind(&mut self, bindings: &Bindings, workspace: &Workspace) -> Result<()> {
        let as_each_type = |address| {
            DType::ALL.iter().map(move |&dtype| View { address, dtype: dtype as u32, strides: 0 })
        };
        let mut views: Vec<View> =
            workspace.iter().map(Memory::address).flat_map(as_each_type).collect();
        let mut all_strides: Vec<Strides> = Vec::new();
        views.extend(bindings.tensors.iter().flatten().map(|tensor| {
            let Some(tensor) = tensor else { return View::zeroed() };
            let strides = tensor.strides().map_or(0, |strides| {
                let inside_out = |axes: &[usize]| {
                    std::array::from_fn(|i| axes.iter().nth_back(i).map_or(1, |&n| n as u64))
                };
                let [sizes, steps] = [tensor.shape(), strides].map(inside_out);
                all_strides.push(Strides { sizes, steps });
                all_strides.len() as u32
            });
            View { address: tensor.address(), dtype: tensor.dtype() as u32, strides }
        }));

        let parts: [&[u8]; 4] = [
            cast_slice(&views),
            cast_slice(&bindings.scalars),
            cast_slice(&bindings.clip_factors),
            cast_slice(&all_strides),
        ];
        let mut contents = Vec::with_capacity(self.contents.len());
        for (start, part) in self.starts.into_iter().zip(parts) {
            contents.resize(start, 0);
            contents.extend_from_slice(part);
        }
        if contents != self.contents {
            self.contents.clear();
            self.memory.device().write(&self.memory, 0, &contents)?;
            self.contents = contents;
        }
        Ok(())
    }
}
