//! Where PyTorch's tensors lie, as the library's tensors over the same memory.

use orthostep::{DType, Device, Error, Memory, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::dlpack::{Geometry, OwnedAxes};
use crate::prefetch::CacheLines;

/// A tensor's storage, which this keeps alive, with the address and bytes that it had.
struct Storage {
    owner: Py<PyAny>,
    address: u64,
    bytes: usize,
}

impl Storage {
    fn of(owner: Bound<PyAny>) -> PyResult<Self> {
        let address = owner.call_method0(intern!(owner.py(), "data_ptr"))?.extract()?;
        Ok(Self { address, bytes: owner.len()?, owner: owner.unbind() })
    }
}

struct View {
    geometry: Geometry<OwnedAxes>,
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
        let storage = Storage::of(tensor.call_method0(intern!(py, "untyped_storage"))?)?;
        let offset = geometry.address.saturating_sub(storage.address) as usize / dtype.bytes();
        Ok(Self { geometry, dtype, offset, storage })
    }

    /// `None` unless the tensor can be read as it is, and has the other's device and shape.
    fn like(tensor: &Bound<PyAny>, other: &Self) -> Option<Self> {
        let (view, other) = (Self::of(tensor).ok()?, &other.geometry);
        let is_negated =
            tensor.call_method0(intern!(tensor.py(), "is_neg")).ok()?.is_truthy().ok()?;
        let matches = view.geometry.place == other.place && view.geometry.shape == other.shape;
        (matches && !is_negated).then_some(view)
    }

    /// A storage that was freed and made smaller may get its old address.
    fn has_its_size(&self, py: Python) -> bool {
        self.storage.owner.bind(py).len().ok() == Some(self.storage.bytes)
    }

    fn on(&self, py: Python, device: &Device, name: &str) -> Result<Tensor, Error> {
        let Self { geometry: Geometry { shape, strides, .. }, dtype, offset, storage } = self;
        // An empty shard's address is arbitrary, and must not make it look tied to another.
        let (address, bytes, offset) =
            if shape.contains(&0) { (0, 0, 0) } else { (storage.address, storage.bytes, *offset) };
        // SAFETY: the package checks that the storage is on this device, and before each step that it
        // has not been resized.
        let memory =
            unsafe { Memory::from_raw(device, address, bytes, storage.owner.clone_ref(py)) };
        Tensor::view(&memory, *dtype, offset, shape, Some(strides)).map_err(|error| match error {
            Error::Tensor { reason, .. } => Error::Tensor { name: name.into(), reason },
            other => other,
        })
    }
}

/// Where each of a list of tensors lay when this was made. Some may be `None`.
#[pyclass(frozen, module = "orthostep._native")]
pub struct Views {
    all: Vec<Option<View>>,
    /// Left for `still_describe` to find, since gradients never need them.
    lines: PyOnceLock<CacheLines>,
}

impl From<Vec<Option<View>>> for Views {
    fn from(all: Vec<Option<View>>) -> Self {
        Self { all, lines: PyOnceLock::new() }
    }
}

#[pymethods]
impl Views {
    /// Raises unless they are dense tensors of a type that the library has.
    #[new]
    pub fn new(tensors: Vec<Option<Bound<PyAny>>>) -> PyResult<Self> {
        let views = tensors.iter().map(|it| it.as_ref().map(View::of).transpose());
        views.collect::<PyResult<Vec<_>>>().map(Self::from)
    }

    /// Whether these tensors still have the addresses, types, shapes and strides that were noted.
    fn still_describe<'py>(&self, py: Python<'py>, tensors: Vec<Bound<'py, PyAny>>) -> bool {
        let views = || self.all.iter().flatten();
        let storages = views().map(|view| view.storage.owner.bind(py));
        self.lines.get_or_init(py, || CacheLines::of(tensors.iter().chain(storages))).prefetch();
        views().count() == tensors.len()
            && views().zip(&tensors).all(|(view, tensor)| view.geometry.describes(tensor))
            && views().all(|view| view.has_its_size(py))
    }

    /// Of the gradients of the weights that this describes. `None` unless each weight and gradient has one
    /// of the `plain` types, and each gradient can be read as it is, with its weight's device and shape.
    fn of_gradients<'py>(
        &self,
        weights: Vec<Bound<'py, PyAny>>,
        plain: Vec<Bound<PyAny>>,
    ) -> Option<Self> {
        let is_plain = |it: &&Bound<PyAny>| plain.iter().any(|own| it.get_type().is(own));
        let gradient = |weight: &Bound<'py, PyAny>| {
            Some(weight).filter(is_plain)?.getattr(intern!(weight.py(), "grad")).ok()
        };
        let gradients = weights.iter().map(gradient).collect::<Option<Vec<_>>>()?;
        let mut views = Vec::with_capacity(gradients.len());
        for (gradient, own) in gradients.iter().zip(&self.all) {
            views.push(match gradient.is_none() {
                true => None,
                false => Some(View::like(Some(gradient).filter(is_plain)?, own.as_ref()?)?),
            });
        }
        Some(views.into())
    }

    /// Leaves out each tensor whose view is `None`, such as a weight with no gradient.
    fn where_present<'py>(&self, tensors: Vec<Bound<'py, PyAny>>) -> Vec<Bound<'py, PyAny>> {
        let pairs = tensors.into_iter().zip(&self.all);
        pairs.filter(|(_, view)| view.is_some()).map(|(tensor, _)| tensor).collect()
    }

    /// The same elements, wherever a resize has since left their storages.
    fn relocated(&self, py: Python) -> PyResult<Self> {
        let relocate = |View { geometry, dtype, offset, storage }: &View| {
            let storage = Storage::of(storage.owner.bind(py).clone())?;
            Ok(View { geometry: geometry.clone(), dtype: *dtype, offset: *offset, storage })
        };
        let views = self.all.iter().map(|it| it.as_ref().map(relocate).transpose());
        views.collect::<PyResult<Vec<_>>>().map(Self::from)
    }
}

impl Views {
    /// The library's tensors over the same memory. `names` has one for each, for errors.
    pub fn optional_tensors(
        &self,
        py: Python,
        device: &Device,
        names: &[impl AsRef<str>],
    ) -> Result<Vec<Option<Tensor>>, Error> {
        let mut tensors = Vec::with_capacity(self.all.len());
        for (view, name) in self.all.iter().zip(names) {
            tensors.push(view.as_ref().map(|it| it.on(py, device, name.as_ref())).transpose()?);
        }
        Ok(tensors)
    }

    /// The same for a list that was made with no `None`.
    pub fn tensors(
        &self,
        py: Python,
        device: &Device,
        names: &[impl AsRef<str>],
    ) -> Result<Vec<Tensor>, Error> {
        Ok(self.optional_tensors(py, device, names)?.into_iter().flatten().collect())
    }
}
