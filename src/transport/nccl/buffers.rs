//! NCCL's own memory, and its registration. Each pair of calls is used only where the library has it.

use std::ffi::c_int;
use std::ops::Range;

use super::sys::{Allocation, Api, Communicator, Handle};
use crate::device::driver::Gpu;
use crate::transport::segments::{Pool, Receipt, Registration, Segment};
use crate::{Device, Memory, Result};

/// Says that every rank's window has the same size.
const SYMMETRIC: c_int = 1;
const WINDOW_ALIGNMENT_BYTES: usize = 4096;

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
        // SAFETY: this is the only owner, the GPU is idle, and no communicator knows the address.
        self.gpu.enter(|| Ok(unsafe { (self.functions.ncclMemFree)(self.address as Handle) })).ok();
    }
}

/// A new segment of the pool. A library too old to register anything gets ordinary memory.
pub(super) fn allocate(pool: &Pool, device: &Device, bytes: usize) -> Result<Memory> {
    let api = Api::get()?;
    let (Some(functions), Some(gpu)) = (&api.allocation, device.gpu()) else {
        return device.allocate(bytes);
    };
    if gpu.memory_bytes()?.0 < bytes {
        return Err(gpu.out_of_memory(bytes));
    }
    let (mut pointer, len) =
        (std::ptr::null_mut(), bytes.max(1).next_multiple_of(WINDOW_ALIGNMENT_BYTES));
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

impl Communicator {
    /// Every rank must call this alike. `wait` returns once the communicator is ready again. `None`
    /// if windows are not offered, which the ranks have agreed on.
    pub fn register_window(
        &self,
        addresses: &Range<u64>,
        wait: impl FnOnce() -> Result<()>,
    ) -> Result<Option<Receipt>> {
        let Some(windows) = &self.api.windows else { return Ok(None) };
        let (start, len) = (addresses.start as Handle, (addresses.end - addresses.start) as usize);
        // NCCL's own thread writes it. After a failure that may yet happen, so it is then never freed.
        let window: *mut Handle = Box::into_raw(Box::new(std::ptr::null_mut()));
        // SAFETY: the communicator is alive, and the addresses are from `ncclMemAlloc`.
        let register = || unsafe {
            (windows.ncclCommWindowRegister)(self.handle as Handle, start, len, window, SYMMETRIC)
        };
        self.gpu.enter(|| self.api.checked("ncclCommWindowRegister", register()))?;
        wait()?;
        // SAFETY: it came from the box above, and NCCL is done with it.
        let window = *unsafe { Box::from_raw(window) };
        Ok((!window.is_null()).then_some((Registration::Window, window as usize)))
    }

    pub fn register_plain(&self, addresses: &Range<u64>) -> Result<Receipt> {
        let (start, len) = (addresses.start as Handle, (addresses.end - addresses.start) as usize);
        let mut handle = std::ptr::null_mut();
        if let Some(plain) = &self.api.plain {
            // SAFETY: the communicator is alive, and the pointer is to a live handle.
            let register = |handle| unsafe {
                (plain.ncclCommRegister)(self.handle as Handle, start, len, handle)
            };
            self.gpu.enter(|| self.api.checked("ncclCommRegister", register(&raw mut handle)))?;
        }
        let kind = if handle.is_null() { Registration::None } else { Registration::Plain };
        Ok((kind, handle as usize))
    }

    pub fn deregister(&self, (registration, handle): Receipt) -> Result<()> {
        let Api { plain, windows, .. } = self.api;
        let function = match registration {
            Registration::Window => windows.as_ref().map(|it| it.ncclCommWindowDeregister),
            Registration::Plain => plain.as_ref().map(|plain| plain.ncclCommDeregister),
            Registration::None => None,
        };
        let Some(function) = function else { return Ok(()) };
        // SAFETY: the handle came from this communicator, and the pool hands it back only once.
        let deregister = || unsafe { function(self.handle as Handle, handle as Handle) };
        self.gpu.enter(|| self.api.checked("deregistering a buffer", deregister()))
    }
}
