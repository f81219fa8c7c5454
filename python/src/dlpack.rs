//! Reads a PyTorch tensor's address, type, shape and strides without calling into Python.
//!
//! This is DLPack's C exchange API (`ATen/dlpack.h`), which takes a tenth of the time of the same
//! attributes and methods. A step reads them for every weight, gradient and buffer of state.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;
use smallvec::SmallVec;

/// `DLDevice`: a kind of device, and its ordinal.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Place(i32, i32);

/// `DLDataType`.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct ElementType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl ElementType {
    pub fn dtype(self) -> Option<orthostep::DType> {
        const FLOAT: u8 = 2;
        const BFLOAT: u8 = 4;
        match (self.code, self.bits, self.lanes) {
            (FLOAT, 32, 1) => Some(orthostep::DType::F32),
            (FLOAT, 16, 1) => Some(orthostep::DType::F16),
            (BFLOAT, 16, 1) => Some(orthostep::DType::Bf16),
            _ => None,
        }
    }
}

#[repr(C)]
struct DlTensor {
    data: *mut c_void,
    device: Place,
    ndim: i32,
    dtype: ElementType,
    shape: *const usize,
    strides: *const usize,
    byte_offset: u64,
}

/// The start of `DLPackExchangeAPI`, in major version 1.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    unused: [*const c_void; 4],
    describe: Option<Describe>,
}

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut DlTensor) -> c_int;

/// Where a tensor's elements are. Its shape and strides are in elements.
#[derive(Clone, PartialEq)]
pub struct Geometry<Axes> {
    pub address: u64,
    pub place: Place,
    pub element: ElementType,
    pub shape: Axes,
    pub strides: Axes,
}

/// Sizes or strides. Those of a matrix or a stack of them need no allocation.
pub type OwnedAxes = SmallVec<[usize; 3]>;

impl Geometry<OwnedAxes> {
    pub fn of(tensor: &Bound<PyAny>) -> PyResult<Self> {
        look_at(tensor, |Geometry { address, place, element, shape, strides }| Self {
            address,
            place,
            element,
            shape: SmallVec::from_slice(shape),
            strides: SmallVec::from_slice(strides),
        })
    }

    /// Whether the tensor still has this geometry.
    pub fn describes(&self, tensor: &Bound<PyAny>) -> bool {
        let &Self { address, place, element, ref shape, ref strides } = self;
        let own = Geometry { address, place, element, shape: &shape[..], strides: &strides[..] };
        look_at(tensor, |now| now == own).unwrap_or(false)
    }
}

/// Of its first element. `None` if DLPack cannot describe it.
pub fn address_of(tensor: &Bound<PyAny>) -> Option<u64> {
    look_at(tensor, |now| now.address).ok()
}

/// `look` must not call into Python, which could change the tensor.
fn look_at<T>(tensor: &Bound<PyAny>, look: impl FnOnce(Geometry<&[usize]>) -> T) -> PyResult<T> {
    static API: PyOnceLock<(Py<PyAny>, Describe)> = PyOnceLock::new();
    let (tensor_type, describe) = API.get_or_try_init(tensor.py(), || find_api(tensor.py()))?;
    // SAFETY: both objects are alive, and the second is a type.
    if unsafe { ffi::PyObject_TypeCheck(tensor.as_ptr(), tensor_type.as_ptr().cast()) } == 0 {
        return Err(PyTypeError::new_err(format!("a {} is not a tensor", tensor.get_type())));
    }
    let mut found = MaybeUninit::uninit();
    // SAFETY: the object is a tensor, and the function fills in the struct unless it raises.
    if unsafe { describe(tensor.as_ptr(), found.as_mut_ptr()) } != 0 {
        // PyTorch puts a C++ backtrace under the first line.
        let raised = PyErr::fetch(tensor.py()).value(tensor.py()).to_string();
        return Err(PyRuntimeError::new_err(raised.lines().next().unwrap_or_default().to_owned()));
    }
    // SAFETY: it has not raised.
    let found = unsafe { found.assume_init() };
    let axes = |first: *const usize| match found.ndim {
        0 => &[][..],
        // SAFETY: these are the tensor's own `ndim` sizes or strides, which are never negative.
        ndim => unsafe { std::slice::from_raw_parts(first, ndim as usize) },
    };
    Ok(look(Geometry {
        address: found.data as u64 + found.byte_offset,
        place: found.device,
        element: found.dtype,
        shape: axes(found.shape),
        strides: axes(found.strides),
    }))
}

fn find_api(py: Python) -> PyResult<(Py<PyAny>, Describe)> {
    let tensor_type = py.import("torch")?.getattr("Tensor")?;
    let capsule = tensor_type.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
    let api = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<ExchangeApi>();
    // SAFETY: a capsule of this name points to a static table, and every version starts with its number.
    let describe =
        unsafe { if api.cast::<u32>().read() == 1 { api.as_ref().describe } else { None } };
    let unknown = || PyRuntimeError::new_err("this PyTorch lacks DLPack's exchange API 1.x");
    Ok((tensor_type.unbind(), describe.ok_or_else(unknown)?))
}
