//! Finds and replaces Python's signal handlers. Each step does that, to hold them back.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

type Handlers<'py> = Vec<(c_int, Bound<'py, PyAny>)>;

/// `signal` wraps this module with conversions to enums, which are too slow to repeat at every step.
const MODULE: &str = "_signal";

/// The number and handler of each of these signals that is handled in Python.
#[pyfunction]
pub fn signal_handlers<'py>(py: Python<'py>, numbers: &[u8]) -> PyResult<Handlers<'py>> {
    static GET: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (get, mut found) = (GET.import(py, MODULE, "getsignal")?, Vec::new());
    for &number in numbers {
        let handler = get.call1((number,))?;
        found.extend(handler.is_callable().then_some((number.into(), handler)));
    }
    Ok(found)
}

/// Leaves each signal's `sigaction` as it was, so a C library's handler and `SA_RESTART` survive.
/// Python runs pending handlers meanwhile. If one raises, the other signals still get theirs.
#[pyfunction]
pub fn set_signal_handlers<'py>(py: Python<'py>, handlers: Handlers<'py>) -> PyResult<()> {
    static SET: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (set, mut result) = (SET.import(py, MODULE, "signal")?, Ok(()));
    for (number, handler) in handlers {
        let mut action = MaybeUninit::uninit();
        // SAFETY: this only fills in the action.
        let is_known = unsafe { libc::sigaction(number, null(), action.as_mut_ptr()) } == 0;
        result = result.and(set.call1((number, handler)).map(drop));
        if is_known {
            // SAFETY: the action is the one that this signal had just now.
            unsafe { libc::sigaction(number, action.as_ptr(), null_mut()) };
        }
    }
    result
}
