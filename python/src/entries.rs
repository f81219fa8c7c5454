//! Tells whether the caller has edited the optimizer's groups or state. Each step asks, about every entry.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::dlpack::address_of;
use crate::prefetch::CacheLines;

/// Compares nested dicts and lists by identity and in order. Python's `==` would compare tensors' values.
/// Where `kept` has a list, the caller may have put another sequence.
#[pyfunction]
pub fn hold_the_same(given: &Bound<PyAny>, kept: &Bound<PyAny>) -> bool {
    if given.is(kept) {
        return true;
    }
    if let (Ok(given), Ok(kept)) = (given.cast::<PyDict>(), kept.cast::<PyDict>()) {
        let mut pairs = given.iter().zip(kept);
        return given.len() == kept.len()
            && pairs.all(|(a, b)| a.0.is(&b.0) && hold_the_same(&a.1, &b.1));
    }
    let Ok(kept) = kept.cast::<PyList>() else { return false };
    let Ok(items) = given.try_iter() else { return false };
    given.len().is_ok_and(|len| len == kept.len())
        && items.zip(kept).all(|(a, b)| a.is_ok_and(|a| hold_the_same(&a, &b)))
}

/// Tensors, with the addresses that their elements had when this was made.
#[pyclass(frozen, module = "orthostep._native")]
pub struct Addresses {
    tensors: Vec<(Py<PyAny>, Option<u64>)>,
    lines: CacheLines,
}

impl Addresses {
    fn of(py: Python, tensors: Vec<(Py<PyAny>, Option<u64>)>) -> Self {
        Self { lines: CacheLines::of(tensors.iter().map(|(it, _)| it.bind(py))), tensors }
    }
}

#[pymethods]
impl Addresses {
    #[new]
    fn new(py: Python, tensors: Vec<Bound<PyAny>>) -> Self {
        Self::of(py, tensors.iter().map(|it| (it.clone().unbind(), address_of(it))).collect())
    }

    #[staticmethod]
    fn joined(py: Python, parts: Vec<PyRef<Self>>) -> Self {
        let all = parts.iter().flat_map(|part| &part.tensors);
        Self::of(py, all.map(|(tensor, address)| (tensor.clone_ref(py), *address)).collect())
    }

    /// False if the caller has given one of them other storage, as `share_memory_` does.
    fn are_unchanged(&self, py: Python) -> bool {
        self.lines.prefetch();
        self.tensors.iter().all(|(tensor, address)| address_of(tensor.bind(py)) == *address)
    }
}
