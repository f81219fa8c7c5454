//! The files that a command reads, none of which its outputs may replace.

use std::path::{Path, PathBuf};

use crate::inspect::{LAUNCH_FILE, PendingSave, cannot_write};
use crate::lab::model::{Model, files};
use crate::{Result, Settings};

#[derive(Clone, Default)]
pub(super) struct InputFiles(Vec<PathBuf>);

impl InputFiles {
    /// A model's files, if one is named, and the kernels and the tuning table of the settings.
    pub fn new(model: Option<&str>, settings: &Settings) -> Result<Self> {
        let model = model.map_or(Ok(Vec::new()), Model::sources)?;
        let kernels =
            settings.kernel_dir.iter().flat_map(|folder| entries(folder)).filter(|path| {
                path.ends_with(LAUNCH_FILE)
                    || path.extension().is_some_and(|end| end == "cu" || end == "cuh")
            });
        Ok(Self(model).with(kernels).with(&settings.tuning))
    }

    pub fn with(mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.0.extend(paths.into_iter().map(Into::into));
        self
    }

    /// Refuses an output that is one of these, by any path or link.
    pub fn protect(&self, output: &Path) -> Result<()> {
        match self.0.iter().find(|input| is_same(input, output)) {
            Some(input) => {
                Err(cannot_write(output, format!("it would replace the input {}", input.display())))
            }
            None => Ok(()),
        }
    }

    /// Checks a file that the user named as an output, before the work is done. A model's folder has
    /// more than the files that are read, so all of its files count.
    pub fn check_output(&self, output: &Path) -> Result<()> {
        files::check_writable(output)?;
        self.clone().with(self.0.iter().flat_map(|input| entries(input))).protect(output)
    }
}

/// The files that a save to this folder would replace or remove.
pub(super) fn checkpoint_files(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    entries(folder).filter(|path| path.file_name().is_some_and(PendingSave::owns))
}

/// Refuses an output that is a checkpoint's folder, or is or would be taken for one of its files.
pub(super) fn protect_checkpoint(folder: &Path, output: &Path) -> Result<()> {
    let is_beside = |other: &Path| is_same(&parent(output), other);
    let is_the_folder = output.file_name() == folder.file_name() && is_beside(&parent(folder));
    let is_inside = output.file_name().is_some_and(PendingSave::owns) && is_beside(folder);
    if is_the_folder || is_inside || checkpoint_files(folder).any(|own| is_same(&own, output)) {
        return Err(cannot_write(
            output,
            format!("it would replace part of the checkpoint {}", folder.display()),
        ));
    }
    Ok(())
}

fn parent(path: &Path) -> PathBuf {
    Path::new(".").join(path.parent().unwrap_or(path))
}

/// Nothing, if it is not a folder.
fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// False if either does not exist.
fn is_same(a: &Path, b: &Path) -> bool {
    #[cfg(unix)]
    let identity = |path: &Path| {
        use std::os::unix::fs::MetadataExt;
        path.metadata().ok().map(|about| (about.dev(), about.ino()))
    };
    #[cfg(not(unix))]
    let identity = |path: &Path| path.canonicalize().ok();
    identity(a).is_some_and(|a| Some(a) == identity(b))
}
