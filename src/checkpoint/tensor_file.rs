//! Reads a safetensors file. Opening one reads its header only.
#![allow(missing_docs, reason = "only the lab, which is not part of the API, shows these")]

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::disk::{self, DiskCall};
use crate::{DType, Error, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub fn dtype_of(stored: Dtype) -> Option<DType> {
    DType::ALL.iter().copied().find(|&dtype| stored_as(dtype) == stored)
}

pub fn stored_as(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::Bf16 => Dtype::BF16,
        DType::F16 => Dtype::F16,
    }
}

pub struct TensorFile {
    pub path: PathBuf,
    pub header: Metadata,
    data_start: u64,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_checked(path, |_| Ok(()))
    }

    /// `check` sees the header's text before it is parsed, which for a long one takes seconds.
    pub(crate) fn open_checked(path: &Path, check: impl Fn(&[u8]) -> Result<()>) -> Result<Self> {
        let refuse = |reason: String| Error::file(path, reason);
        let ((mut file, size), mut word) = (open_regular(path)?, [0; 8]);
        let header_bytes = file.read_exact(&mut word).map(|()| u64::from_le_bytes(word));
        let header_bytes = header_bytes.ok().filter(|&bytes| bytes <= MAX_HEADER_BYTES);
        let header_bytes = header_bytes
            .ok_or_else(|| refuse("not a safetensors file: it has no header".into()))?;
        let cut = |wanted: u64| {
            refuse(format!("the file is cut short: it has {size} bytes of {wanted} or more"))
        };

        let (data_start, mut text) = (8 + header_bytes, vec![0; header_bytes.min(size) as usize]);
        file.read_exact(&mut text).map_err(|_| cut(data_start))?;
        check(&text)?;
        let header: Metadata = serde_json::from_slice(&text)
            .map_err(|error| refuse(format!("not a safetensors file: {error}")))?;
        match data_start.saturating_add(header.data_len() as u64) {
            wanted if size < wanted => Err(cut(wanted)),
            wanted if size > wanted => {
                Err(refuse(format!("it has {size} bytes, but its header describes {wanted}")))
            }
            _ => Ok(Self { path: path.into(), header, data_start }),
        }
    }

    /// In the order of their names.
    pub fn tensors(&self) -> Vec<(String, &TensorInfo)> {
        self.header.tensors().into_iter().sorted_by(|a, b| a.0.cmp(&b.0)).collect()
    }

    /// Bytes of the data that follows the header.
    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let read = |path| {
            let (mut file, mut bytes) = (File::open(path)?, vec![0; range.len()]);
            file.seek(SeekFrom::Start(self.data_start + range.start as u64))?;
            file.read_exact(&mut bytes).map(|()| bytes)
        };
        disk::call(DiskCall::Read, &self.path, read).map_err(|error| Error::file(&self.path, error))
    }
}

/// With its size. Anything but a regular file is refused unopened, since opening a pipe can wait for ever.
pub(super) fn open_regular(path: &Path) -> Result<(File, u64)> {
    let about = path.metadata().map_err(|error| Error::file(path, error))?;
    if !about.is_file() {
        return Err(Error::file(path, "not a regular file"));
    }
    let file = disk::call(DiskCall::Read, path, File::open);
    file.map(|file| (file, about.len())).map_err(|error| Error::file(path, error))
}
