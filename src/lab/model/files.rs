//! Whole arrays in safetensors files. Files are replaced atomically.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use safetensors::tensor::{TensorInfo, TensorView};
use tempfile::{NamedTempFile, TempPath};

use super::array::Array;
use super::description::check_count;
use crate::inspect::{cannot_write, stored_as};
use crate::{DType, Error, Result};

pub use crate::inspect::{TensorFile, dtype_of};

impl TensorFile {
    /// A file of weights or gradients, which is refused at once if it has too many for an optimizer.
    pub(super) fn open_model(path: &Path) -> Result<Self> {
        // Each tensor has this key once.
        let count = |text: &[u8]| String::from_utf8_lossy(text).matches("\"data_offsets\"").count();
        Self::open_checked(path, |text| check_count(count(text)))
    }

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
        has_more.then(|| serialize_without(&self.path, &[], Some(self), names)).transpose()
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
fn serialize_without(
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

/// The bytes for `path`: the arrays, and the metadata and all other tensors of `base`, byte for byte.
pub fn serialize(
    path: &Path,
    arrays: &[(&str, &Array)],
    base: Option<&TensorFile>,
) -> Result<Vec<u8>> {
    serialize_without(path, arrays, base, &arrays.iter().map(|&(name, _)| name).collect())
}

pub fn write(path: &Path, arrays: &[(&str, &Array)], base: Option<&TensorFile>) -> Result<()> {
    write_bytes(path, &serialize(path, arrays, base)?)
}

pub fn write_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    commit(vec![StagedFile::new(path, bytes)?], || Ok(()))
}

/// New contents that are on the disk, beside the file that they will replace.
pub struct StagedFile {
    pub path: PathBuf,
    target: PathBuf,
    temporary: TempPath,
}

impl StagedFile {
    pub fn new(path: &Path, bytes: &[u8]) -> Result<Self> {
        let (temporary, target) = temporary_beside(path)?;
        let fill = |mut file: &File| {
            if let Ok(old) = target.metadata() {
                file.set_permissions(old.permissions())?;
            }
            std::io::Write::write_all(&mut file, bytes).and_then(|()| file.sync_all())
        };
        fill(temporary.as_file()).map_err(|error| cannot_write(path, error))?;
        Ok(Self { path: path.into(), target, temporary: temporary.into_temp_path() })
    }

    /// Gives the old file, if there is one, a second name.
    fn keep_old(&self) -> std::io::Result<Option<TempPath>> {
        let (old, kept) = (&self.target, self.temporary.with_added_extension("old"));
        if old.symlink_metadata().is_err() {
            return Ok(None);
        }
        // Some file systems have no links. There the old file moves aside for a moment.
        fs::hard_link(old, &kept).or_else(|_| fs::rename(old, &kept))?;
        TempPath::try_from_path(kept).map(Some)
    }
}

/// Puts every file in its place, and then calls `last`. If any of that fails, the old files are put back.
pub fn commit(files: Vec<StagedFile>, last: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut replaced = Vec::new();
    let replace = |file: StagedFile| {
        let failed = |error| cannot_write(&file.path, error);
        replaced.push((file.target.clone(), file.keep_old().map_err(failed)?));
        file.temporary.persist(&file.target).map_err(|error| failed(error.error))
    };
    let result = files.into_iter().try_for_each(replace).and_then(|()| last());
    for (target, old) in replaced.into_iter().rev().filter(|_| result.is_err()) {
        match old {
            None => _ = fs::remove_file(target),
            // If it cannot go back, it stays under its second name.
            Some(mut old) => {
                let is_stuck = fs::rename(&old, target).is_err();
                old.disable_cleanup(is_stuck);
            }
        }
    }
    result
}

pub fn make_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(|error| cannot_write(folder, error))
}

/// A folder's files with this extension, without the `._` files in which macOS keeps attributes.
pub fn files_in(folder: &Path, extension: &str) -> std::io::Result<BTreeSet<PathBuf>> {
    let is_data = |entry: &fs::DirEntry| !entry.file_name().as_encoded_bytes().starts_with(b"._");
    let paths = folder.read_dir()?.flatten().filter(is_data).map(|entry| entry.path());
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
