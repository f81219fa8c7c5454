//! A thin layer over the CUDA driver. Handles cross it as integers, so that they may cross threads.

mod allocation;
mod launch;
mod stream;

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::Mutex;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
pub(crate) use launch::{Function, Grid};
pub(crate) use stream::{Event, Stream};

use crate::util::lock;
use crate::{Error, Result};

/// Calls the driver, and names the function in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::device::driver::checked(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
use call;

fn checked(function: &str, status: CUresult) -> Result<()> {
    status.result().map_err(|error| {
        let text = error.error_string().map(CStr::to_string_lossy).unwrap_or_default();
        Error::driver(function, format!("{text} ({status:?})"))
    })
}

/// The newest CUDA version that the driver supports, as (major, minor).
pub(crate) fn version() -> Result<(u32, u32)> {
    // SAFETY: this only tries to open the driver's library. Without it, cudarc's calls would panic.
    if !unsafe { sys::is_culib_present() } {
        let remedy = "found no libcuda.so; install NVIDIA's driver, or use the CPU backend";
        return Err(Error::missing("the CUDA driver", remedy));
    }
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { call!(cuDriverGetVersion(&mut version)) }?;
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// How many GPUs this process can see. None at all is an error that says why.
pub(crate) fn gpu_count() -> Result<usize> {
    let (major, minor) = version()?;
    if major < 12 {
        let remedy = format!("this one supports CUDA {major}.{minor}; update it");
        return Err(Error::missing("a driver for CUDA 12", remedy));
    }
    let mut count = 0;
    // SAFETY: the driver is present, and the pointer is to a live integer.
    let status = unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) };
    status.map_err(|error| Error::missing("a GPU", error))?;
    if count == 0 {
        return Err(Error::missing("a GPU", "the driver reports none"));
    }
    Ok(count as usize)
}

/// A GPU with its primary context, which is the one that PyTorch and NCCL use too.
#[derive(Debug)]
pub(crate) struct Gpu {
    pub ordinal: usize,
    pub name: String,
    pub capability: (u32, u32),
    pub multiprocessors: usize,
    context: usize,
}

impl Gpu {
    /// A GPU stays open until the process ends, so handles into its context never dangle.
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &Gpu>> = Mutex::new(BTreeMap::new());
        let mut open = lock(&OPEN);
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu);
        }
        let mut gpu = Self::describe(ordinal)?;
        let mut context = std::ptr::null_mut();
        // SAFETY: a device's handle is its ordinal, and the pointer is to a live handle.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, ordinal as i32)) }?;
        gpu.context = context as usize;
        Ok(open.entry(ordinal).or_insert(Box::leak(Box::new(gpu))))
    }

    /// Whether the GPU is there and new enough. This takes none of its memory.
    pub fn check_usable(ordinal: usize) -> Result<()> {
        Self::describe(ordinal).map(drop)
    }

    /// Everything but the context.
    fn describe(ordinal: usize) -> Result<Self> {
        let count = gpu_count()?;
        if ordinal >= count {
            return Err(Error::missing(&format!("GPU {ordinal}"), format!("there are {count}")));
        }
        let (device, mut name) = (ordinal as i32, [0u8; 256]);
        // SAFETY: the device exists, and the buffer is longer than the driver is told.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device)) }?;
        let name =
            CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the device exists, and the pointer is to a live integer.
            unsafe { call!(cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as u32)
        };
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let multiprocessors =
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        if major < 8 {
            let remedy = format!("{name} has {major}.{minor}; use the CPU backend");
            return Err(Error::missing("a GPU of compute capability 8.0", remedy));
        }
        Ok(Self { ordinal, name, capability: (major, minor), multiprocessors, context: 0 })
    }

    /// Runs `work` with this GPU current, and leaves the caller's own context as it was.
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut current = std::ptr::null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(cuCtxGetCurrent(&mut current)) }?;
        if current as usize == self.context {
            return work();
        }
        // SAFETY: the context is retained for good.
        unsafe { call!(cuCtxPushCurrent_v2(self.context as sys::CUcontext)) }?;
        let result = work();
        // SAFETY: this pops the context pushed above, into a live handle.
        let popped = unsafe { call!(cuCtxPopCurrent_v2(&mut std::ptr::null_mut())) };
        result.and_then(|value| popped.map(|()| value))
    }

    /// As [`Self::enter`], for work that has nothing to do with any graph. By default, even a query
    /// of an event breaks the capture of a graph that another thread has begun.
    pub fn enter_beside_captures<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a live mode, which is swapped with this thread's.
        let mut swap = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        self.enter(|| {
            swap()?;
            let result = work();
            swap().and(result)
        })
    }

    /// Tells this GPU from every other, on any machine.
    pub fn uuid(&self) -> Result<[u8; 16]> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: a device's handle is its ordinal, and the pointer is to a live value.
        unsafe { call!(cuDeviceGetUuid_v2(&mut uuid, self.ordinal as i32)) }?;
        Ok(bytemuck::cast(uuid.bytes))
    }

    /// Waits for the work of every stream.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: a context is current.
        self.enter(|| unsafe { call!(cuCtxSynchronize()) })
    }
}
