//! Device memory and pinned host memory.

use cudarc::driver::sys::{self, CUresult};

use super::{Gpu, call, checked};
use crate::error::PINNED_HOST;
use crate::{Error, Result};

impl Gpu {
    /// Free and total bytes, by the driver's count.
    pub fn memory_bytes(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live integers.
        self.enter(|| unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) })?;
        Ok((free, total))
    }

    pub fn out_of_memory(&self, bytes: usize) -> Error {
        let free = self.memory_bytes().map(|(free, _)| format!(", {} MiB free", free >> 20));
        let (place, detail) = (format!("GPU {}", self.ordinal), free.unwrap_or_default());
        Error::OutOfMemory { place, bytes, detail }
    }

    pub fn allocate(&'static self, bytes: usize) -> Result<Allocation> {
        let mut address = 0;
        // SAFETY: the pointer is to a live integer.
        match self.enter(|| Ok(unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) }))? {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(self.out_of_memory(bytes)),
            status => checked("cuMemAlloc", status),
        }?;
        Ok(Allocation { gpu: self, address, pinned: false })
    }

    /// Not write-combined, which would make the host's reads very slow.
    pub fn allocate_pinned(&'static self, bytes: usize) -> Result<Allocation> {
        let mut address = std::ptr::null_mut();
        // SAFETY: the pointer is to a live pointer.
        match self.enter(|| Ok(unsafe { sys::cuMemHostAlloc(&mut address, bytes.max(1), 0) }))? {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                let (place, detail) = (PINNED_HOST.into(), ", which the driver refused".into());
                Err(Error::OutOfMemory { place, bytes, detail })
            }
            status => checked("cuMemHostAlloc", status),
        }?;
        Ok(Allocation { gpu: self, address: address as u64, pinned: true })
    }
}

/// Freed on drop, once the GPU has finished its queued work.
pub(crate) struct Allocation {
    gpu: &'static Gpu,
    pub address: u64,
    pinned: bool,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address came from the matching call, and this is its only owner.
        let free = || unsafe {
            match self.pinned {
                true => call!(cuMemFreeHost(self.address as *mut _)),
                false => call!(cuMemFree_v2(self.address)),
            }
        };
        // An error here means that the context is lost, and its memory with it.
        self.gpu.synchronize().and(self.gpu.enter(free)).ok();
    }
}
