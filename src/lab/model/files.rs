//! Whole arrays in safetensors files. Files are replaced atomically.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use safetensors::tensor::{TensorInfo, TensorView};
use tempfile::NamedTempFile;

use super::array::Array;
use crate::inspect::{cannot_write, stored_as};
use crate::{DType, Error, Result};

pub use crate::inspect::{TensorFile, dtype_of};

impl TensorFile {
    /// A tensor's type, if it is one that a kernel can read.
    pub fn float_type(&self, name: &str, info: &TensorInfo) -> Result<DType> {
        let reason = format!("tensor {name} is {}, not F32, BF16 or F16", info.dtype);
        dtype_of(info.dtype).ok_or_else(|| Error::file(&self.path, reason))
    }

    /// `None` if the file has no such tensor.
    pub fn array(&self, name: &str) -> Result<Option<Array>> {
        let read = |info: &TensorInfo| {
            let (dtype, shape) = (self.float_type(name, info)?, info.shape.clone());
            Ok(Array { dtype, shape, bytes: self.bytes(info)? })
        };
        self.header.info(name).map(read).transpose()
    }

    /// A safetensors file of this one's metadata and of the tensors that are not in `names`. `None`
    /// if there is neither.
    pub fn without(&self, names: &HashSet<&str>) -> Result<Option<Vec<u8>>> {
        let has_more = self.header.metadata().is_some()
            || self.tensors().iter().any(|(name, _)| !names.contains(name.as_str()));
        has_more.then(|| serialize(&self.path, &[], Some(self), names)).transpose()
    }

    fn bytes(&self, info: &TensorInfo) -> Result<Vec<u8>> {
        self.read(info.data_offsets.0..info.data_offsets.1)
    }
}

/// Fails now if the file could not be written later.
pub fn check_writable(path: &Path) -> Result<()> {
    temporary_beside(path).map(drop)
}

/// A file's bytes: the arrays, and the metadata and tensors of `base` that `left_out` does not name.
fn serialize(
    path: &Path,
    arrays: &[(&str, &Array)],
    base: Option<&TensorFile>,
    left_out: &HashSet<&str>,
) -> Result<Vec<u8>> {
    let mut views = HashMap::new();
    let view = |dtype, shape: &[usize], bytes| {
        TensorView::new(dtype, shape.into(), bytes).map_err(|error| Error::file(path, error))
    };
    for &(name, array) in arrays {
        views.insert(name, view(stored_as(array.dtype), &array.shape, &array.bytes)?);
    }
    let mut kept = Vec::new();
    if let Some(base) = base {
        for (name, info) in base.tensors().into_iter().filter(|it| !left_out.contains(&*it.0)) {
            kept.push((name, info, base.bytes(info)?));
        }
    }
    for (name, info, bytes) in &kept {
        views.insert(name, view(info.dtype, &info.shape, bytes)?);
    }

    let metadata = base.and_then(|base| base.header.metadata().clone());
    safetensors::serialize(views, metadata).map_err(|error| Error::file(path, error))
}

/// Writes the arrays, and with them the metadata and all other tensors of `base`, byte for byte.
pub fn write(path: &Path, arrays: &[(&str, &Array)], base: Option<&TensorFile>) -> Result<()> {
    let names: HashSet<&str> = arrays.iter().map(|&(name, _)| name).collect();
    write_bytes(path, &serialize(path, arrays, base, &names)?)
}

pub fn write_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    let (temporary, target) = temporary_beside(path)?;
    let finish = || {
        std::io::Write::write_all(&mut temporary.as_file(), bytes)?;
        temporary.as_file().sync_all()?;
        if let Ok(old) = target.metadata() {
            temporary.as_file().set_permissions(old.permissions())?;
        }
        temporary.persist(&target).map(drop).map_err(std::io::Error::from)
    };
    finish().map_err(|error| cannot_write(path, error))
}

pub fn make_folder(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder).map_err(|error| cannot_write(folder, error))
}

/// A folder's files with this extension.
pub fn files_in(folder: &Path, extension: &str) -> std::io::Result<BTreeSet<PathBuf>> {
    let paths = folder.read_dir()?.flatten().map(|entry| entry.path());
    Ok(paths.filter(|path| path.extension().is_some_and(|end| end == extension)).collect())
}

/// A temporary file, and the file that it will replace, with symbolic links resolved.
fn temporary_beside(path: &Path) -> Result<(NamedTempFile, PathBuf)> {
    // Renaming over a device such as /dev/null would replace it.
    if (path.exists() && !path.is_file()) || path.to_string_lossy().ends_with('/') {
        return Err(cannot_write(path, "it is not a regular file"));
    }
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    let folder =
        target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let create = |path: &Path| File::create_new(path);
    let file = tempfile::Builder::new().prefix(".orthostep-").make_in(folder, create);
    Ok((file.map_err(|error| cannot_write(path, error.kind()))?, target))
}
