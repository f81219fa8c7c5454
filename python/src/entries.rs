//! Tells whether the caller has edited `optimizer.state`. Each step asks, about every entry.

use pyo3::prelude::*;
use pyo3::types::PyDict;

/// Compares nested dicts by identity and in order. Python's `==` would compare tensors' values.
#[pyfunction]
pub fn hold_the_same(first: &Bound<PyAny>, second: &Bound<PyAny>) -> bool {
    if first.is(second) {
        return true;
    }
    let (Ok(first), Ok(second)) = (first.cast::<PyDict>(), second.cast::<PyDict>()) else {
        return false;
    };
    let mut pairs = first.iter().zip(second);
    first.len() == second.len() && pairs.all(|(a, b)| a.0.is(&b.0) && hold_the_same(&a.1, &b.1))
}
