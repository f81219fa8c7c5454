//! Safetensors files. Opening one reads its header only; writing one is whole or not at all.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use tempfile::NamedTempFile;

use super::Array;
use crate::{DType, Error, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub fn dtype_of(stored: Dtype) -> Option<DType> {
    DType::ALL.iter().copied().find(|&dtype| stored_as(dtype) == stored)
}

fn stored_as(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::Bf16 => Dtype::BF16,
        DType::F16 => Dtype::F16,
    }
}

pub struct TensorFile {
    pub path: PathBuf,
    header: Metadata,
    data_start: u64,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let refuse = |reason: String| Error::file(path, reason);
        let mut file = File::open(path).map_err(|error| Error::file(path, error))?;
        let about = file.metadata().map_err(|error| Error::file(path, error))?;
        if !about.is_file() {
            return Err(refuse("not a regular file".into()));
        }
        let (size, mut word) = (about.len(), [0; 8]);
        let header_bytes = file.read_exact(&mut word).map(|()| u64::from_le_bytes(word));
        let header_bytes = header_bytes.ok().filter(|&bytes| bytes <= MAX_HEADER_BYTES);
        let header_bytes = header_bytes
            .ok_or_else(|| refuse("not a safetensors file: it has no header".into()))?;
        let cut = |wanted: u64| {
            refuse(format!("the file is cut short: it has {size} bytes of {wanted} or more"))
        };

        let (data_start, mut text) = (8 + header_bytes, vec![0; header_bytes.min(size) as usize]);
        file.read_exact(&mut text).map_err(|_| cut(data_start))?;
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
        let mut tensors: Vec<_> = self.header.tensors().into_iter().collect();
        tensors.sort_by(|a, b| a.0.cmp(&b.0));
        tensors
    }

    pub fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.header.info(name)
    }

    /// A tensor's type, if it is one that a kernel can read.
    pub fn float_type(&self, name: &str, info: &TensorInfo) -> Result<DType> {
        let refuse = || {
            Error::file(
                &self.path,
                format!("tensor {name} is {}, not F32, BF16 or F16", info.dtype),
            )
        };
        dtype_of(info.dtype).ok_or_else(refuse)
    }

    /// `None` if the file has no such tensor.
    pub fn array(&self, name: &str) -> Result<Option<Array>> {
        let read = |info: &TensorInfo| {
            Ok(Array {
                dtype: self.float_type(name, info)?,
                shape: info.shape.clone(),
                bytes: self.bytes(info)?,
            })
        };
        self.info(name).map(read).transpose()
    }

    fn bytes(&self, info: &TensorInfo) -> Result<Vec<u8>> {
        let (start, end) = info.data_offsets;
        let read = || {
            let (mut file, mut bytes) = (File::open(&self.path)?, vec![0; end - start]);
            file.seek(SeekFrom::Start(self.data_start + start as u64))?;
            file.read_exact(&mut bytes).map(|()| bytes)
        };
        read().map_err(|error| Error::file(&self.path, error))
    }
}

/// Fails now if the file could not be written later.
pub fn check_writable(path: &Path) -> Result<()> {
    temporary_beside(path).map(drop)
}

/// Writes the arrays, and with them the metadata and all other tensors of `base`, byte for byte.
pub fn write(path: &Path, arrays: &[(&str, &Array)], base: Option<&TensorFile>) -> Result<()> {
    let mut views = HashMap::new();
    let view = |dtype, shape: &[usize], bytes| {
        TensorView::new(dtype, shape.into(), bytes).map_err(|error| Error::file(path, error))
    };
    for &(name, array) in arrays {
        views.insert(name, view(stored_as(array.dtype), &array.shape, &array.bytes)?);
    }
    let mut kept = Vec::new();
    if let Some(base) = base {
        for (name, info) in
            base.tensors().into_iter().filter(|(name, _)| !views.contains_key(name.as_str()))
        {
            kept.push((name, info, base.bytes(info)?));
        }
    }
    for (name, info, bytes) in &kept {
        views.insert(name, view(info.dtype, &info.shape, bytes)?);
    }

    let (temporary, target) = temporary_beside(path)?;
    let metadata = base.and_then(|base| base.header.metadata().clone());
    let bytes =
        safetensors::serialize(views, metadata).map_err(|error| Error::file(path, error))?;
    let finish = || {
        std::io::Write::write_all(&mut temporary.as_file(), &bytes)?;
        temporary.as_file().sync_all()?;
        if let Ok(old) = target.metadata() {
            temporary.as_file().set_permissions(old.permissions())?;
        }
        temporary.persist(&target).map(drop).map_err(std::io::Error::from)
    };
    finish().map_err(|error| Error::file(path, format!("cannot be written: {error}")))
}

/// Also returns the file to replace, which for a link is the one that it points to.
fn temporary_beside(path: &Path) -> Result<(NamedTempFile, PathBuf)> {
    // Renaming over a device such as /dev/null would replace it.
    if (path.exists() && !path.is_file()) || path.to_string_lossy().ends_with('/') {
        return Err(Error::file(path, "cannot be written: it is not a regular file"));
    }
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    let folder =
        target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let create = |path: &Path| File::create_new(path);
    let file = tempfile::Builder::new().prefix(".orthostep-").make_in(folder, create);
    let file =
        file.map_err(|error| Error::file(path, format!("cannot be written: {}", error.kind())))?;
    Ok((file, target))
}
