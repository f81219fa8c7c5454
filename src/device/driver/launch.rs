//! Loading and launching kernels.

use std::ffi::{CString, c_void};

use cudarc::driver::sys;

use super::{Gpu, Stream, call};
use crate::{Error, Result};

/// A kernel that stays loaded for as long as its GPU is open.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Function {
    raw: usize,
    shared_bytes: usize,
}

impl Function {
    /// # Safety
    /// `cubin` must be whole, as the compiler made it.
    pub unsafe fn load(gpu: &Gpu, cubin: &[u8], name: &str, shared_bytes: usize) -> Result<Self> {
        let name =
            CString::new(name).map_err(|error| Error::driver("cuModuleGetFunction", error))?;
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let (mut module, mut raw) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the caller vouches for the image, and the other pointers are to live values.
        gpu.enter(|| unsafe {
            call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
            call!(cuModuleGetFunction(&mut raw, module, name.as_ptr()))?;
            call!(cuFuncSetAttribute(raw, limit, shared_bytes as i32))
        })?;
        Ok(Self { raw: raw as usize, shared_bytes })
    }
}

/// A one-dimensional launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub blocks: usize,
    pub threads: usize,
}

impl Stream {
    /// Launches a kernel. From Hopper on, a `dependent` launch may start before the previous has ended.
    ///
    /// # Safety
    /// `arguments` must be the bytes of the kernel's parameters, the memory that it reaches must be
    /// allocated, and it must call `follow_previous_kernel` before it does so.
    pub unsafe fn launch(
        &self,
        function: Function,
        grid: Grid,
        dependent: bool,
        arguments: &[Vec<u8>],
    ) -> Result<()> {
        let blocks = i32::try_from(grid.blocks)
            .map_err(|_| Error::driver("cuLaunchKernelEx", "a launch has 2^31 blocks or more"))?;
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: function.shared_bytes as u32,
            hStream: self.raw(),
            attrs: &mut attribute,
            numAttrs: u32::from(dependent && self.gpu().capability.0 >= 9),
        };
        let mut pointers: Vec<_> =
            arguments.iter().map(|bytes| bytes.as_ptr() as *mut c_void).collect();
        let (function, no_extra) = (function.raw as sys::CUfunction, std::ptr::null_mut());
        // SAFETY: the caller vouches for the kernel, and the driver copies the arguments at once.
        self.gpu().enter(|| unsafe {
            call!(cuLaunchKernelEx(&config, function, pointers.as_mut_ptr(), no_extra))
        })
    }
}

impl Gpu {
    /// Describes a batch of 16-bit matrices to Hopper's copy engine, in swizzled boxes of 64 by 64.
    /// `sizes` are columns, rows and matrices; `strides_bytes` those of a row and of a matrix.
    pub fn tensor_map(
        &self,
        address: u64,
        sizes: [u64; 3],
        strides_bytes: [u64; 2],
    ) -> Result<[u64; 16]> {
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: this only fills in `map`, from live arrays of the lengths that three axes need.
        self.enter(|| unsafe {
            call!(cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                3,
                address as *mut c_void,
                sizes.as_ptr(),
                strides_bytes.as_ptr(),
                [64, 64, 1].as_ptr(),
                [1, 1, 1].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))
        })?;
        Ok(map.opaque)
    }
}
