//! Reads the text files that users write.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// More than a manifest of 2²⁰ tensors takes. A larger file is some other kind, given by mistake.
const MAX_BYTES: u64 = 256 << 20;

/// UTF-8 with or without a byte-order mark, or the UTF-16 that Windows tools write. Lines end in `\n`.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let refuse = |reason: &dyn ToString| Error::file(path, reason.to_string());
    let about = path.metadata().map_err(|error| refuse(&error))?;
    // Opening a pipe can wait for ever.
    if !about.is_file() {
        return Err(refuse(&"not a regular file"));
    }
    if about.len() > MAX_BYTES {
        return Err(refuse(&"it has over 256 MiB, which is too much for a text file"));
    }
    let bytes = std::fs::read(path).map_err(|error| refuse(&error))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        return Err(refuse(&"it is neither UTF-8 nor UTF-16 with a byte-order mark"));
    }
    Ok(text.replace("\r\n", "\n"))
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|error| Error::file(path, error))
}

/// A JSON object whose `format` is this one, in `version` 1.
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path, format: &str) -> Result<T> {
    #[derive(Deserialize)]
    #[serde(expecting = "an object with a format and a version")]
    struct Label {
        format: String,
        version: u64,
    }
    let refuse = |reason| Err(Error::file(path, reason));
    match read_json(path)? {
        Label { format: found, .. } if found != format => {
            refuse(format!("its format is {found:?}, not {format:?}"))
        }
        Label { version: 1, .. } => read_json(path),
        Label { version, .. } => {
            refuse(format!("it has version {version}, and this release reads version 1"))
        }
    }
}
