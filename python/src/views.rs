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

    /// A storage that was freed and made smaller may get its old address.
    fn has_its_size(&self, py: Python) -> bool {
        bytes_of(self.storage.owner.bind(py)).ok() == Some(self.storage.bytes)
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
    /// Short loops let the processor wait for several tensors' memory at once.
    fn still_describe(&self, py: Python, tensors: Vec<Bound<PyAny>>) -> bool {
        let views = || self.0.iter().flatten();
        views().count() == tensors.len()
            && views().zip(&tensors).all(|(view, tensor)| view.geometry.describes(tensor))
            && views().all(|view| view.has_its_size(py))
    }

    /// Of the gradients of the weights that this describes. `None` unless each weight and gradient has one
    /// of the `plain` types, and each gradient can be read as it is, with its weight's device and shape.
    fn of_gradients(&self, weights: Vec<Bound<PyAny>>, plain: Vec<Bound<PyAny>>) -> Option<Self> {
        let is_plain = |it: &&Bound<PyAny>| plain.iter().any(|own| it.get_type().is(own));
        let of_gradient = |(weight, own): (&Bound<PyAny>, &Option<View>)| {
            let (py, own) = (weight.py(), &own.as_ref()?.geometry);
            let gradient = Some(weight).filter(is_plain)?.getattr(intern!(py, "grad")).ok()?;
            if gradient.is_none() {
                return Some(None);
            }
            let view = View::of(Some(&gradient).filter(is_plain)?).ok()?;
            let is_negated = gradient.call_method0(intern!(py, "is_neg")).ok()?.is_truthy().ok()?;
            let matches = view.geometry.place == own.place && view.geometry.shape == own.shape;
            (matches && !is_negated).then_some(Some(view))
        };
        weights.iter().zip(&self.0).map(of_gradient).collect::<Option<_>>().map(Self)
    }

    /// Which are not `None`.
    fn present(&self) -> Vec<bool> {
        self.0.iter().map(Option::is_some).collect()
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
