//! NCCL's own memory, for buffers that are to be registered.

use super::sys::{Allocation, Api, Handle, needs_cuda};
use crate::device::driver::Gpu;
use crate::transport::segments::{Pool, Segment};
use crate::{Device, Memory, Result};

/// NCCL registers whole pages.
const PAGE_BYTES: usize = 4096;

/// From `ncclMemAlloc`.
struct Buffer {
    functions: &'static Allocation,
    gpu: &'static Gpu,
    address: u64,
    segment: Option<Segment>,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // An error here means that the context is lost, and its memory with it.
        self.gpu.synchronize().ok();
        self.segment = None;
        // SAFETY: this is the only owner, the GPU is idle, and no communicator will use the address.
        self.gpu.enter(|| Ok(unsafe { (self.functions.ncclMemFree)(self.address as Handle) })).ok();
    }
}

/// A new segment of the pool.
pub(super) fn allocate(pool: &Pool, device: &Device, bytes: usize) -> Result<Memory> {
    let api = Api::get()?;
    let functions = api.allocation.as_ref().ok_or_else(|| api.too_old_to_register())?;
    let gpu = device.gpu().ok_or_else(needs_cuda)?;
    if gpu.memory_bytes()?.0 < bytes {
        return Err(gpu.out_of_memory(bytes));
    }
    let (mut pointer, len) = (std::ptr::null_mut(), bytes.max(1).next_multiple_of(PAGE_BYTES));
    gpu.enter(|| {
        // SAFETY: the pointer is to a live pointer.
        api.checked("ncclMemAlloc", unsafe { (functions.ncclMemAlloc)(&mut pointer, len) })
    })?;
    let address = pointer as u64;
    let segment = Some(pool.add(address..address + len as u64));
    // SAFETY: the buffer has these bytes, and nothing else knows of it.
    Ok(unsafe {
        Memory::from_raw(device, address, bytes, Buffer { functions, gpu, address, segment })
    })
}
