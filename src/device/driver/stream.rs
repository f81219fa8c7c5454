//! Streams, events and copies.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent_flags, CUresult, CUstream_flags};

use super::{Gpu, call, checked};
use crate::Result;

/// A queue of work on one GPU.
#[derive(Clone, Debug)]
pub(crate) struct Stream(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    gpu: &'static Gpu,
    raw: usize,
    owned: bool,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: this is the last use of a stream made here. Its queued work still runs.
            self.gpu.enter(|| unsafe { call!(cuStreamDestroy_v2(self.raw as sys::CUstream)) }).ok();
        }
    }
}

impl Stream {
    /// A high-priority stream's blocks take a free multiprocessor before others' do.
    pub fn new(gpu: &'static Gpu, high_priority: bool) -> Result<Self> {
        // Lower is sooner, and the driver clamps it to its range.
        let priority = if high_priority { -100 } else { 0 };
        let (mut raw, flags) = (std::ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: the pointer is to a live handle.
        gpu.enter(|| unsafe {
            call!(cuStreamCreateWithPriority(&mut raw, flags as u32, priority))
        })?;
        Ok(Self(Arc::new(Handle { gpu, raw: raw as usize, owned: true })))
    }

    /// # Safety
    /// `raw` must be a stream of this GPU's primary context that outlives the result.
    pub unsafe fn borrowed(gpu: &'static Gpu, raw: usize) -> Self {
        Self(Arc::new(Handle { gpu, raw, owned: false }))
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.0.gpu
    }

    pub fn raw(&self) -> sys::CUstream {
        self.0.raw as sys::CUstream
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.gpu().enter(|| unsafe { call!(cuStreamSynchronize(self.raw())) })
    }

    /// Whether its work goes into a CUDA graph, instead of running.
    pub fn is_capturing(&self) -> Result<bool> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive, and the pointer is to a live status.
        self.gpu().enter(|| unsafe { call!(cuStreamIsCapturing(self.raw(), &mut status)) })?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// An event that completes with the work queued so far.
    pub fn record_event(&self) -> Result<Event> {
        self.record(CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// As [`Self::record_event`], for [`Event::milliseconds_since`].
    pub fn timestamp(&self) -> Result<Event> {
        self.record(CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn record(&self, flags: CUevent_flags) -> Result<Event> {
        self.gpu().enter(|| {
            let mut raw = std::ptr::null_mut();
            // SAFETY: the pointer is to a live handle.
            unsafe { call!(cuEventCreate(&mut raw, flags as u32)) }?;
            let event = Event { gpu: self.gpu(), raw: raw as usize };
            // SAFETY: the event and the stream are alive.
            unsafe { call!(cuEventRecord(raw, self.raw())) }.map(|()| event)
        })
    }

    /// Later work on this stream waits for the event. The host does not.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        self.gpu().enter(|| unsafe { call!(cuStreamWaitEvent(self.raw(), event.raw(), 0)) })
    }

    /// # Safety
    /// The device range must be allocated.
    pub unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let (source, len) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the driver has staged pageable memory by the time that this returns.
        self.gpu()
            .enter(|| unsafe { call!(cuMemcpyHtoDAsync_v2(address, source, len, self.raw())) })
    }

    /// # Safety
    /// The device range must be allocated.
    pub unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let (target, len) = (bytes.as_mut_ptr().cast(), bytes.len());
        // A blocked copy can hold up other threads' calls, such as the one that would abort NCCL.
        self.synchronize()?;
        // SAFETY: the wait below ends the copy while `bytes` is still borrowed.
        let copy = || unsafe { call!(cuMemcpyDtoHAsync_v2(target, address, len, self.raw())) };
        self.gpu().enter(copy)?;
        self.synchronize()
    }

    /// # Safety
    /// Both ranges must be allocated, on the device or pinned.
    pub unsafe fn copy(&self, target: u64, source: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        self.gpu().enter(|| unsafe { call!(cuMemcpyAsync(target, source, len, self.raw())) })
    }

    /// Copies consecutive rows to places that are a stride apart.
    ///
    /// # Safety
    /// Both device ranges must be allocated.
    pub unsafe fn spread(
        &self,
        (target, stride): (u64, usize),
        source: u64,
        width: usize,
        rows: usize,
    ) -> Result<()> {
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: std::ptr::null(),
            srcDevice: source,
            srcArray: std::ptr::null_mut(),
            srcPitch: width,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: std::ptr::null_mut(),
            dstDevice: target,
            dstArray: std::ptr::null_mut(),
            dstPitch: stride,
            WidthInBytes: width,
            Height: rows,
        };
        // SAFETY: the caller vouches for the ranges.
        self.gpu().enter(|| unsafe { call!(cuMemcpy2DAsync_v2(&copy, self.raw())) })
    }

    /// Holds later work on this stream back. The host does not wait.
    pub fn pause(&self, time: Duration) -> Result<()> {
        unsafe extern "C" fn sleep(microseconds: *mut c_void) {
            std::thread::sleep(Duration::from_micros(microseconds as u64));
        }
        let microseconds = time.as_micros() as usize as *mut c_void;
        // SAFETY: the function makes no call to the driver, and its argument is only a number.
        self.gpu()
            .enter(|| unsafe { call!(cuLaunchHostFunc(self.raw(), Some(sleep), microseconds)) })
    }

    /// # Safety
    /// The device range must be allocated.
    pub unsafe fn fill(&self, address: u64, len: usize, byte: u8) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.gpu().enter(|| unsafe { call!(cuMemsetD8Async(address, byte, len, self.raw())) })
    }
}

/// A point in a stream.
#[derive(Debug)]
pub(crate) struct Event {
    gpu: &'static Gpu,
    raw: usize,
}

impl Event {
    fn raw(&self) -> sys::CUevent {
        self.raw as sys::CUevent
    }

    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match self.gpu.enter_beside_captures(|| Ok(unsafe { sys::cuEventQuery(self.raw()) }))? {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => checked("cuEventQuery", status).map(|()| true),
        }
    }

    /// Both events must be finished timestamps.
    pub fn milliseconds_since(&self, earlier: &Self) -> Result<f32> {
        // cudarc panics on a missing symbol, and this one came with CUDA 12.8.
        if super::version()? < (12, 8) {
            return Err(crate::Error::missing("a driver for CUDA 12.8", "timing needs it"));
        }
        let mut elapsed = 0.0;
        // SAFETY: the events are alive, and the pointer is to a live number.
        let measure =
            || unsafe { call!(cuEventElapsedTime_v2(&mut elapsed, earlier.raw(), self.raw())) };
        self.gpu.enter(measure).map(|()| elapsed)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the event's last use. Streams that already wait for it still do.
        self.gpu.enter_beside_captures(|| unsafe { call!(cuEventDestroy_v2(self.raw())) }).ok();
    }
}
