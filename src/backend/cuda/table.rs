//! The table through which a run binds its slots. The layout is that of `cuda/elementwise.cuh`.

use bytemuck::{Pod, Zeroable, cast_slice};

use crate::backend::{Bindings, Rates, Workspace};
use crate::model::MAX_AXES;
use crate::plan::{Arena, Role, Slot};
use crate::{DType, Device, Memory, Result};

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct View {
    address: u64,
    dtype: u32,
    strides: u32,
}

/// Sizes and steps, innermost axis first.
type Strides = [[u64; MAX_AXES]; 2];

/// State is always contiguous, so only a weight and its gradient can have strides.
const STRIDED_ROLES: usize = 2;

const WORKSPACE_SLOTS: usize = Arena::COUNT * DType::ALL.len();

pub(super) fn slot_index(slot: Slot) -> u64 {
    match slot {
        Slot::Workspace(arena, dtype) => {
            (arena as usize * DType::ALL.len() + dtype as usize) as u64
        }
        Slot::Tensor(tensor, role) => {
            (WORKSPACE_SLOTS + tensor * Role::COUNT + role as usize) as u64
        }
    }
}

pub(super) struct BindingTable {
    memory: Memory,
    /// The bytes where the views, the rates, the clip factors and the strides start.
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
        let rates = (WORKSPACE_SLOTS + tensors * Role::COUNT) * size_of::<View>();
        let factors = rates + tensors * size_of::<Rates>();
        let strides = (factors + clip_factors * size_of::<f32>()).next_multiple_of(8);
        ([0, rates, factors, strides], strides + tensors * STRIDED_ROLES * size_of::<Strides>())
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    /// The kernels' `Bindings`.
    pub fn pointers(&self) -> [u64; 4] {
        self.starts.map(|start| self.memory.address() + start as u64)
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
            let Some(tensor) = tensor else { return View::default() };
            let strides = tensor.strides().map_or(0, |strides| {
                let inside_out = |axes: &[usize]| {
                    std::array::from_fn(|i| axes.iter().nth_back(i).map_or(1, |&n| n as u64))
                };
                all_strides.push([tensor.shape(), strides].map(inside_out));
                all_strides.len() as u32
            });
            View { address: tensor.address(), dtype: tensor.dtype() as u32, strides }
        }));

        let parts: [&[u8]; 4] = [
            cast_slice(&views),
            cast_slice(&bindings.rates),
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
