//! The kernels' text: as shipped, or from a folder that the user has edited.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use crate::{Error, Result, digest, text};

macro_rules! shipped {
    ($($name:literal),+ $(,)?) => {
        &[$(($name, include_str!(concat!("../../cuda/", $name)))),+]
    };
}

const SHIPPED: &[(&str, &str)] = shipped![
    "adamw.cu",
    "barrier.cuh",
    "box.cuh",
    "chain.cuh",
    "common.cuh",
    "copy.cu",
    "elementwise.cuh",
    "guard.cu",
    "momentum.cu",
    "normalise.cu",
    "norms.cu",
    "outbox.cuh",
    "product.cu",
    "product.cuh",
    "product_simple.cu",
    "qk_clip.cu",
    "reduce.cu",
    "resident.cu",
    "scheduler.cuh",
    "sum_squares.cu",
    "tree_sum.cuh",
    "update.cu",
    "wgmma.cuh",
];

#[derive(Debug)]
pub(crate) struct Sources {
    /// `None` for the shipped ones.
    pub folder: Option<PathBuf>,
    /// By name.
    pub files: BTreeMap<String, String>,
    pub digest: String,
}

impl Sources {
    pub fn shipped() -> Arc<Self> {
        static ALL: LazyLock<Arc<Sources>> = LazyLock::new(|| {
            Sources::new(
                None,
                SHIPPED.iter().map(|&(name, text)| (name.into(), text.into())).collect(),
            )
        });
        ALL.clone()
    }

    /// Every kernel must be there. Any `.cuh` file beside them may be included.
    pub fn read(folder: &Path) -> Result<Arc<Self>> {
        let listed = folder.read_dir().map_err(|error| Error::file(folder, error))?.flatten();
        let names = listed.filter_map(|entry| entry.file_name().into_string().ok());
        // Editors keep locks and drafts under names that start with a dot.
        let headers = names.filter(|name| name.ends_with(".cuh") && !name.starts_with('.'));
        let kernels =
            SHIPPED.iter().map(|file| file.0.to_owned()).filter(|name| name.ends_with(".cu"));
        let read = |name: String| match folder.join(&name) {
            path if path.exists() => Ok((name, text::read_text(&path)?)),
            path => Err(Error::file(
                &path,
                "it is missing; `orthostep kernels export` writes every file",
            )),
        };
        Ok(Self::new(Some(folder.into()), kernels.chain(headers).map(read).collect::<Result<_>>()?))
    }

    fn new(folder: Option<PathBuf>, files: BTreeMap<String, String>) -> Arc<Self> {
        let digest = digest(&files.values().map(String::as_bytes).collect::<Vec<_>>())[..12].into();
        Arc::new(Self { folder, files, digest })
    }

    /// The names and texts of a kernel's file, and then of the headers that it may reach.
    pub fn of(&self, kernel: &str) -> Vec<(&str, &str)> {
        let all = || self.files.iter().map(|(name, text)| (name.as_str(), text.as_str()));
        let mut reached: Vec<_> =
            all().filter(|(name, _)| name.strip_suffix(".cu") == Some(kernel)).collect();
        while let Some(header) = all().find(|file| {
            let includes = |line: &str| line.contains("include") && line.contains(file.0);
            file.0.ends_with(".cuh")
                && !reached.contains(file)
                && reached.iter().any(|(_, text)| text.lines().any(includes))
        }) {
            reached.push(header);
        }
        reached
    }
}

#[test]
fn every_file_of_the_folder_is_shipped_and_reached() {
    let sources = Sources::shipped();
    let on_disk = Sources::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("cuda")).unwrap();
    assert_eq!(sources.files, on_disk.files);
    let reached =
        super::Variant::all(true).into_iter().flat_map(|variant| sources.of(variant.name()));
    assert_eq!(reached.collect::<BTreeMap<_, _>>().len(), sources.files.len());
    assert_eq!(sources.of("copy").len(), 3);
}
