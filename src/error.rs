//! The one error type.

use std::fmt::Display;
use std::path::PathBuf;

/// The result of everything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and with what.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows what its fields are")]
pub enum Error {
    /// An option has a value that cannot be used.
    #[error("option {name}: {reason}")]
    Option { name: String, reason: String },
    /// A tensor has a shape, type or place that cannot be used.
    #[error("tensor {name}: {reason}")]
    Tensor { name: String, reason: String },
    /// A mesh or placement is impossible.
    #[error("layout: {0}")]
    Layout(String),
    /// A file cannot be read or written.
    #[error("{}: {reason}", path.display())]
    File { path: PathBuf, reason: String },
    /// A library or device is not there.
    #[error("{component} is missing: {remedy}")]
    Missing { component: String, remedy: String },
    /// There is not enough memory.
    #[error("not enough {place} memory: {} MiB needed{detail}", bytes.div_ceil(1 << 20))]
    OutOfMemory { place: String, bytes: usize, detail: String },
    /// A kernel did not compile.
    #[error("kernel {kernel} did not compile:\n{log}")]
    Compile { kernel: String, log: String },
    /// A call to the driver or one of its libraries failed.
    #[error("{call} failed: {reason}")]
    Driver { call: String, reason: String },
    /// Another rank failed, stalled or exited.
    #[error("{0}")]
    Transport(String),
    /// Ranks were given different tensors, options or gradients.
    #[error("ranks disagree: {0}")]
    Disagreement(String),
    /// A plan broke one of its own rules. This is a bug in orthostep.
    #[error("faulty plan: {0}")]
    Plan(String),
}

/// The places of [`Error::OutOfMemory`] that are not a GPU.
pub(crate) const HOST: &str = "host";
pub(crate) const PINNED_HOST: &str = "pinned host";

pub(crate) fn require(name: &str, value: impl Display, holds: bool, wanted: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::option(name, format!("must be {wanted}, not {value}"))) }
}

impl Error {
    /// Whether this is a lack of host memory, pinned or not, as opposed to a GPU's.
    pub fn is_host_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory { place, .. } if [HOST, PINNED_HOST].contains(&&**place))
    }

    pub(crate) fn option(name: &str, reason: impl ToString) -> Self {
        Self::Option { name: name.into(), reason: reason.to_string() }
    }

    pub(crate) fn tensor(name: &str, reason: impl ToString) -> Self {
        Self::Tensor { name: name.into(), reason: reason.to_string() }
    }

    pub(crate) fn file(path: &std::path::Path, reason: impl ToString) -> Self {
        Self::File { path: path.into(), reason: reason.to_string() }
    }

    pub(crate) fn missing(component: &str, remedy: impl ToString) -> Self {
        Self::Missing { component: component.into(), remedy: remedy.to_string() }
    }

    pub(crate) fn driver(call: &str, reason: impl ToString) -> Self {
        Self::Driver { call: call.into(), reason: reason.to_string() }
    }
}
