//! Where PyTorch's tensors lie, as the library's tensors over the same memory.

use std::sync::Arc;

use orthostep::{DType, Device, Error, Memory, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::dlpack::Geometry;

/// A tensor's storage, which this keeps alive, with the address and bytes that it had.
struct Storage {
    owner: Arc<Py<PyAny>>,
    address: u64,
    bytes: usize,
}

impl Storage {
    fn of(owner: Arc<Py<PyAny>>, py: Python) -> PyResult<Self> {
        let address = owner.call_method0(py, intern!(py, "data_ptr"))?.extract(py)?;
        Ok(Self { address, bytes: bytes_of(owner.bind(py))?, owner })
    }
}

fn bytes_of(storage: &Bound<PyAny>) -> PyResult<usize> {
    storage.call_method0(intern!(storage.py(), "nbytes"))?.extract()
}

struct View {
    geometry: Geometry<Vec<usize>>,
    dtype: DType,
    /// In elements, from the start of the storage.
    offset: usize,
    storage: Storage,
}

impl View {
    fn of(tensor: &Bound<PyAny>) -> PyResult<Self> {
        let (geometry, py) = (Geometry::of(tensor)?, tensor.py());
        let unsupported = || PyTypeError::new_err("a tensor must be float32, bfloat16 or float16");
        let dtype = geometry.element.dtype().ok_or_else(unsupported)?;
        let owner = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let storage = Storage::of(Arc::new(owner.unbind()), py)?;
        let offset = geometry.address.saturating_sub(storage.address) as usize / dtype.bytes();
        Ok(Self { geometry, dtype, offset, storage })
    }

    /// The size is compared too, as a storage that was freed and made smaller may get its old address.
    fn describes(&self, tensor: &Bound<PyAny>) -> bool {
        let Storage { owner, bytes, .. } = &self.storage;
        self.geometry.describes(tensor) && bytes_of(owner.bind(tensor.py())).ok() == Some(*bytes)
    }

    fn on(&self, device: &Device, name: &str) -> Result<Tensor, Error> {
        let Self { geometry: Geometry { shape, strides, .. }, dtype, offset, storage } = self;
        // An empty shard's address is arbitrary, and must not make it look tied to another.
        let (address, bytes, offset) =
            if shape.contains(&0) { (0, 0, 0) } else { (storage.address, storage.bytes, *offset) };
        // SAFETY: the package checks that the storage is on this device, and before each step that it
        // has not been resized.
        let memory = unsafe { Memory::from_raw(device, address, bytes, storage.owner.clone()) };
        Tensor::view(&memory, *dtype, offset, shape, Some(strides)).map_err(|error| match error {
            Error::Tensor { reason, .. } => Error::Tensor { name: name.into(), reason },
            other => other,
        })
    }
}

/// Where each of a list of tensors lay when this was made. Some may be `None`.
#[pyclass(frozen, module = "orthostep._native")]
pub struct Views(Vec<Option<View>>);

#[pymethods]
impl Views {
    /// Raises unless they are dense tensors of a type that the library has.
    #[new]
    pub fn new(tensors: Vec<Option<Bound<PyAny>>>) -> PyResult<Self> {
        let views = tensors.iter().map(|it| it.as_ref().map(View::of).transpose());
        Ok(Self(views.collect::<PyResult<_>>()?))
    }

    /// Whether these tensors still have the addresses, types, shapes and strides that were noted.
    fn still_describe(&self, tensors: Vec<Bound<PyAny>>) -> bool {
        let mut pairs = self.0.iter().zip(&tensors);
        self.0.len() == tensors.len()
            && pairs.all(|(view, tensor)| view.as_ref().is_some_and(|it| it.describes(tensor)))
    }

    /// Whether each has the device and the shape of its counterpart.
    fn match_devices_and_shapes(&self, others: &Self) -> bool {
        let pairs = self.0.iter().zip(&others.0).filter_map(|it| it.0.as_ref().zip(it.1.as_ref()));
        let mut pairs = pairs.map(|(own, other)| (&own.geometry, &other.geometry));
        pairs.all(|(own, other)| own.place == other.place && own.shape == other.shape)
    }

    /// The same elements, wherever a resize has since left their storages.
    fn relocated(&self, py: Python) -> PyResult<Self> {
        let relocate = |View { geometry, dtype, offset, storage }: &View| {
            let storage = Storage::of(storage.owner.clone(), py)?;
            Ok(View { geometry: geometry.clone(), dtype: *dtype, offset: *offset, storage })
        };
        let views = self.0.iter().map(|it| it.as_ref().map(relocate).transpose());
        Ok(Self(views.collect::<PyResult<_>>()?))
    }
}

impl Views {
    /// The library's tensors over the same memory. `names` has one for each, for errors.
    pub fn optional_tensors(
        &self,
        device: &Device,
        names: &[impl AsRef<str>],
    ) -> Result<Vec<Option<Tensor>>, Error> {
        let named = self.0.iter().zip(names);
        named
            .map(|(view, name)| view.as_ref().map(|it| it.on(device, name.as_ref())).transpose())
            .collect()
    }

    /// The same for a list that was made with no `None`.
    pub fn tensors(
        &self,
        device: &Device,
        names: &[impl AsRef<str>],
    ) -> Result<Vec<Tensor>, Error> {
        Ok(self.optional_tensors(device, names)?.into_iter().flatten().collect())
    }
}
