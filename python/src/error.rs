//! From the library's errors to Python's exceptions.

use std::cell::RefCell;

use orthostep::Error;
use pyo3::exceptions::{PyException, PyMemoryError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

thread_local! {
    /// What a callback raised. Callbacks run on the thread that called the library.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Calls back into Python. An exception crosses the library as an error, and comes out as the cause.
pub fn call_back<T>(
    work: impl FnOnce(Python) -> PyResult<T>,
    describe: impl FnOnce(String) -> Error,
) -> Result<T, Error> {
    Python::attach(work).map_err(|raised| {
        let error = describe(raised.to_string());
        RAISED.set(Some(raised));
        error
    })
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    fn or_raise(self) -> PyResult<T> {
        let cause = RAISED.take();
        self.map_err(|error| Python::attach(|py| exception(py, &error, cause)))
    }
}

fn exception(py: Python, error: &Error, cause: Option<PyErr>) -> PyErr {
    let text = error.to_string();
    let exception = match (error, &cause) {
        // Such as KeyboardInterrupt.
        (_, Some(cause)) if !cause.is_instance_of::<PyException>(py) => return cause.clone_ref(py),
        (Error::Option { .. } | Error::Tensor { .. } | Error::Layout(_), _) => {
            PyValueError::new_err(text)
        }
        (Error::File { .. }, _) => PyOSError::new_err(text),
        _ if error.is_host_memory() => PyMemoryError::new_err(text),
        (Error::OutOfMemory { .. }, _) => {
            let made = py
                .import("torch")
                .and_then(|torch| torch.call_method1("OutOfMemoryError", (text,)));
            made.map_or_else(|error| error, PyErr::from_value)
        }
        _ => PyRuntimeError::new_err(text),
    };
    exception.set_cause(py, cause);
    exception
}
