//! PyTorch's streams and allocator as the library sees them, and the library's buffers.

use std::sync::Arc;

use orthostep::{Allocator, Error, Memory, Tensor};
use pyo3::prelude::*;

use crate::error::{OrRaise, call_back};

/// The CPU, or a stream of a GPU.
#[pyclass(frozen, module = "orthostep._native")]
pub struct Device(pub orthostep::Device);

#[pymethods]
impl Device {
    #[staticmethod]
    fn cpu() -> Self {
        Self(orthostep::Device::cpu())
    }

    /// `allocate` takes a number of bytes, and returns their address and an object that owns them.
    #[staticmethod]
    fn cuda(ordinal: usize, stream: usize, allocate: Py<PyAny>) -> PyResult<Self> {
        // SAFETY: PyTorch's streams are of the primary context, and it never destroys one.
        let device = unsafe { orthostep::Device::cuda_stream(ordinal, stream) }.or_raise()?;
        Ok(Self(device.with_allocator(Arc::new(TorchAllocator(allocate)))))
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

/// Makes the `later` stream of a GPU wait for all that the `earlier` has been given so far.
#[pyfunction]
pub fn order_streams(py: Python, ordinal: usize, earlier: usize, later: usize) -> PyResult<()> {
    // SAFETY: as in `Device::cuda`.
    let on = |stream| unsafe { orthostep::Device::cuda_stream(ordinal, stream) };
    py.detach(|| on(later)?.follow(&on(earlier)?)).or_raise()
}

struct TorchAllocator(Py<PyAny>);

impl Allocator for TorchAllocator {
    fn allocate(&self, device: &orthostep::Device, bytes: usize) -> Result<Memory, Error> {
        let (address, owner): (u64, Py<PyAny>) = call_back(
            |py| self.0.bind(py).call1((bytes,))?.extract(),
            |cause| Error::OutOfMemory {
                place: "device".into(),
                bytes,
                detail: format!(" ({cause})"),
            },
        )?;
        // SAFETY: the owner is a new tensor of that many bytes, on this stream.
        Ok(unsafe { Memory::from_raw(device, address, bytes, owner) })
    }
}

/// A buffer of state or a part of the workspace, which lives at least as long as this does.
#[pyclass(frozen, module = "orthostep._native")]
pub struct StateBuffer(pub Tensor);

#[pymethods]
impl StateBuffer {
    #[getter]
    fn address(&self) -> u64 {
        self.0.address()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    #[getter]
    fn strides(&self) -> Option<&[usize]> {
        self.0.strides()
    }

    #[getter]
    fn pinned(&self) -> bool {
        self.0.memory().is_pinned()
    }
}
