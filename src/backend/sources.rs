//! The kernels' text: as shipped, or from a folder that the user has edited.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use itertools::Itertools;

use crate::util::digest;
use crate::{Error, Options, Result, text};

macro_rules! shipped {
    ($($name:literal),+ $(,)?) => {
        &[$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/cuda/", $name)))),+]
    };
}

const SHIPPED: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/shipped.rs"));

/// The kernels that every release has exported. Where a folder lacks another, the shipped one runs.
/// But the default heuristic chooses only product kernels that the folder has.
const REQUIRED: &str = "adamw.cu copy.cu guard.cu momentum.cu normalise.cu norms.cu product.cu \
    product_simple.cu qk_clip.cu reduce.cu resident.cu sum_squares.cu update.cu";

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

    /// The [`REQUIRED`] kernels must be there. Any `.cuh` file beside them may be included.
    pub fn read(folder: &Path) -> Result<Arc<Self>> {
        let listed = folder.read_dir().map_err(|error| Error::file(folder, error))?.flatten();
        let names = listed.filter_map(|entry| entry.file_name().into_string().ok());
        // Editors keep locks and drafts under names that start with a dot.
        let headers = names.filter(|name| name.ends_with(".cuh") && !name.starts_with('.'));
        let is_read =
            |name: &&str| REQUIRED.split(' ').contains(name) || folder.join(name).exists();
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

    /// The folder's other C++ files. No kernel is made of one, and none can be included.
    pub fn strays(&self) -> Vec<String> {
        let listed = self.folder.iter().flat_map(|folder| folder.read_dir()).flatten().flatten();
        let names = listed.map(|entry| entry.file_name().to_string_lossy().into_owned());
        let is_source = |name: &str| [".cu", ".h", ".hpp"].iter().any(|end| name.ends_with(end));
        let is_stray = |name: &String| !name.starts_with('.') && !self.files.contains_key(name);
        names.filter(|name| is_source(name) && is_stray(name)).sorted().collect()
    }

    pub fn has(&self, kernel: &str) -> bool {
        self.files.contains_key(&format!("{kernel}.cu"))
    }

    /// Refuses an option that the folder's kernels would ignore, as they do not read `StepOptions`.
    pub fn require_options(&self, options: &Options) -> Result<()> {
        let needs = [
            ("max_grad_norm", options.max_grad_norm.is_some()),
            ("cautious_weight_decay", options.cautious_weight_decay),
            ("stochastic_rounding", options.stochastic_rounding),
        ];
        let Some((folder, (option, _))) = self.folder.as_ref().zip(needs.iter().find(|it| it.1))
        else {
            return Ok(());
        };
        let reads = |kernel| self.of(kernel).iter().any(|file| file.0 == "options.cuh");
        let Some(old) = ["momentum", "update", "adamw"].into_iter().find(|it| !reads(it)) else {
            return Ok(());
        };
        let advice = "export the kernels to a new folder, and make your edits there";
        Err(Error::file(folder, format!("its {old}.cu is older than {option}; {advice}")))
    }

    /// Whether `passes.cuh` may stand in for the kernels of its passes. It must not hide an edit to one.
    pub fn has_passes(&self) -> bool {
        let kernels = ["momentum", "norms", "normalise", "update"];
        let unedited = || kernels.iter().all(|kernel| self.of(kernel) == ALL.of(kernel));
        self.folder.is_none() || (self.files.contains_key("passes.cuh") && unedited())
    }

    /// Whether `product.cu` knows that a ticket may stand for a strip of tiles.
    pub fn has_strips(&self) -> bool {
        self.of("product").iter().any(|file| file.0 == "strips.cuh")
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
