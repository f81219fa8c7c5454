//! The kernels' text: as shipped, or from a folder that the user has edited.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use crate::util::digest;
use crate::{Error, Result, text};

macro_rules! shipped {
    ($($name:literal),+ $(,)?) => {
        &[$(($name, include_str!(concat!("../../cuda/", $name)))),+]
    };
}

const SHIPPED: &[(&str, &str)] = shipped![
    "adamw.cu",
    "barrier.cuh",
    "bindings.cuh",
    "box.cuh",
    "chain.cuh",
    "common.cuh",
    "copy.cu",
    "elementwise.cuh",
    "guard.cu",
    "masters.cu",
    "mma.cuh",
    "momentum.cu",
    "norm.cuh",
    "normalise.cu",
    "norms.cu",
    "outbox.cuh",
    "passes.cuh",
    "product.cu",
    "product.cuh",
    "product_mma.cu",
    "product_simple.cu",
    "qk_clip.cu",
    "reduce.cu",
    "resident.cu",
    "scheduler.cuh",
    "sum_squares.cu",
    "thin.cu",
    "tickets.cuh",
    "transpose.cu",
    "tree_sum.cuh",
    "update.cu",
    "walk.cuh",
    "wgmma.cuh",
];

/// Folders that earlier releases exported lack these, and then the shipped ones run. But the default
/// heuristic chooses only product kernels that the folder has.
const ADDED_LATER: &[&str] = &["masters.cu", "product_mma.cu", "thin.cu", "transpose.cu"];

const MISSING: &str = "it is missing; `orthostep kernels export` writes every file";

#[derive(Debug)]
pub(crate) struct Sources {
    /// `None` for the shipped ones.
    pub folder: Option<PathBuf>,
    /// By name.
    pub files: BTreeMap<String, String>,
    pub digest: String,
}

static ALL: LazyLock<Arc<Sources>> = LazyLock::new(|| {
    Sources::new(None, SHIPPED.iter().map(|&(name, text)| (name.into(), text.into())).collect())
});

impl Sources {
    pub fn shipped() -> Arc<Self> {
        ALL.clone()
    }

    /// Every kernel must be there, but for [`ADDED_LATER`]. Any `.cuh` file beside them may be included.
    pub fn read(folder: &Path) -> Result<Arc<Self>> {
        let listed = folder.read_dir().map_err(|error| Error::file(folder, error))?.flatten();
        let names = listed.filter_map(|entry| entry.file_name().into_string().ok());
        // Editors keep locks and drafts under names that start with a dot.
        let headers = names.filter(|name| name.ends_with(".cuh") && !name.starts_with('.'));
        let is_read = |name: &&str| !ADDED_LATER.contains(name) || folder.join(name).exists();
        let kernels = SHIPPED.iter().map(|file| file.0).filter(|name| name.ends_with(".cu"));
        let kernels = kernels.filter(is_read).map(String::from);
        let read = |name: String| match folder.join(&name) {
            path if path.exists() => Ok((name, text::read_text(&path)?)),
            path => Err(Error::file(&path, MISSING)),
        };
        Ok(Self::new(Some(folder.into()), kernels.chain(headers).map(read).collect::<Result<_>>()?))
    }

    fn new(folder: Option<PathBuf>, files: BTreeMap<String, String>) -> Arc<Self> {
        let digest = digest(&files.values().map(String::as_bytes).collect::<Vec<_>>())[..12].into();
        Arc::new(Self { folder, files, digest })
    }

    pub fn has(&self, kernel: &str) -> bool {
        self.files.contains_key(&format!("{kernel}.cu"))
    }

    /// Whether `passes.cuh` may stand in for the kernels of its passes. It must not hide an edit to one.
    pub fn has_passes(&self) -> bool {
        let kernels = ["momentum", "norms", "normalise", "update"];
        let unedited = || kernels.iter().all(|kernel| self.of(kernel) == ALL.of(kernel));
        self.folder.is_none() || (self.files.contains_key("passes.cuh") && unedited())
    }

    /// Whether `passes.cuh` may run, and it or the kernel around it is not as shipped.
    pub fn has_edited_passes(&self) -> bool {
        self.has_passes() && self.of("product") != ALL.of("product")
    }

    /// The names and texts of a kernel's file, and then of the headers that it may reach.
    pub fn of(&self, kernel: &str) -> Vec<(&str, &str)> {
        let files = if self.has(kernel) { &self.files } else { &ALL.files };
        let all = || files.iter().map(|(name, text)| (name.as_str(), text.as_str()));
        let mut reached: Vec<_> =
            all().filter(|(name, _)| name.strip_suffix(".cu") == Some(kernel)).collect();
        while let Some(header) = all().find(|file| {
            let includes = |line: &str| line.contains("include") && line.contains(file.0);
            let is_new = file.0.ends_with(".cuh") && !reached.contains(file);
            is_new && reached.iter().any(|(_, text)| text.lines().any(includes))
        }) {
            reached.push(header);
        }
        reached
    }
}
