//! The crate's one error type.

use std::{io, path::PathBuf};

/// The result of reading or drawing records.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why records could not be read or drawn. Each message holds its own cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder could not be read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    File {
        /// What was being done to it.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A line is not a valid record.
    #[error("{}, line {line}: {cause}", path.display())]
    Record {
        /// The file that holds it.
        path: PathBuf,
        /// Counted from 1.
        line: usize,
        /// What is wrong, with the field's name where there is one.
        cause: String,
    },
    /// No record has a job that the output is made from.
    #[error("nothing to draw: no record has the job {}", wanted.join(" or "))]
    NothingToDraw {
        /// The jobs that would have served.
        wanted: Vec<&'static str>,
    },
    /// A picture could not be made.
    #[error("cannot draw {name}: {cause}")]
    Picture {
        /// Its file name.
        name: String,
        /// What went wrong.
        cause: String,
    },
}

impl Error {
    pub(crate) fn file(action: &'static str, path: impl Into<PathBuf>, cause: io::Error) -> Self {
        Self::File { action, path: path.into(), cause }
    }
}
