//! Finds the safetensors files of a model that is a folder, or is given by its index.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::inspect::{Manifest, read_json};
use crate::lab::model::files::{TensorFile, files_in};
use crate::{Error, Result};

const INDEX: &str = "model.safetensors.index.json";
/// The extensions of what `torch.save` writes.
const PICKLES: [&str; 4] = ["bin", "pt", "pth", "ckpt"];

pub(super) struct Shards {
    /// Each with the tensors that an index says it has.
    pub files: BTreeMap<PathBuf, Vec<String>>,
}

impl Shards {
    /// `None` if the path is neither a folder nor an index.
    pub fn of(path: &Path) -> Result<Option<Self>> {
        match path.is_dir() {
            true if path.join(INDEX).exists() => Self::by_index(&path.join(INDEX)).map(Some),
            true => Self::by_listing(path).map(Some),
            false if path.to_string_lossy().ends_with(".index.json") => {
                Self::by_index(path).map(Some)
            }
            false => Ok(None),
        }
    }

    pub fn open(&self) -> Result<Vec<TensorFile>> {
        let open = |(path, listed): (&PathBuf, &Vec<String>)| {
            refuse_pickle(path)?;
            let file = TensorFile::open_model(path)?;
            match listed.iter().find(|name| file.header.info(name).is_none()) {
                Some(name) => Err(Error::file(
                    path,
                    format!("it lacks tensor {name}, which the index puts there"),
                )),
                None => Ok(file),
            }
        };
        self.files.iter().map(open).collect()
    }

    fn by_index(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let mut files = BTreeMap::<_, Vec<_>>::new();
        for (tensor, file) in read_json::<Index>(path)?.weight_map {
            files.entry(path.parent().unwrap_or(path).join(file)).or_default().push(tensor);
        }
        Ok(Self { files })
    }

    fn by_listing(folder: &Path) -> Result<Self> {
        let list =
            |extension| files_in(folder, extension).map_err(|error| Error::file(folder, error));
        let files = list("safetensors")?;
        if files.is_empty() {
            for extension in PICKLES {
                list(extension)?.iter().try_for_each(|path| refuse_pickle(path))?;
            }
            let reason = "it has no .safetensors files; pass the folder that has them, or a JSON manifest of names and shapes";
            return Err(Error::file(folder, reason));
        }
        if Manifest::read(folder).is_ok() {
            let reason = "it is a checkpoint, whose files hold blocks and state; `step --resume DIR --out FILE` writes its weights as a model";
            return Err(Error::file(folder, reason));
        }
        // If each shard's neighbours are there, all are.
        if let Some(missing) =
            files.iter().flat_map(|path| neighbours(path)).find(|path| !files.contains(path))
        {
            return Err(Error::file(&missing, "this shard of the model is missing"));
        }
        Ok(Self { files: files.into_iter().map(|path| (path, Vec::new())).collect() })
    }
}

/// The shards before and after one that is named like `model-00002-of-00005.safetensors`.
fn neighbours(path: &Path) -> Vec<PathBuf> {
    let find = || {
        let (start, count) = path.file_stem()?.to_str()?.rsplit_once("-of-")?;
        let prefix = start.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = &start[prefix.len()..];
        let (number, width) = (digits.parse::<u64>().ok()?, digits.len());
        let name = |number: String| {
            path.with_file_name(format!("{prefix}{number}-of-{count}.safetensors"))
        };
        // Shard 10 does not show whether shard 9 is padded.
        let named = |number: u64| {
            Some(name(number.to_string()))
                .filter(|it| it.exists())
                .unwrap_or_else(|| name(format!("{number:0width$}")))
        };
        // Some makers count from 0, and then the count may or may not be the last number.
        let last = count.parse::<u64>().ok()?.checked_sub(named(0).exists().into())?;
        let near = [number.saturating_sub(1), number.saturating_add(1)].into_iter();
        Some(near.filter(|near| (1..=last).contains(near)).map(named).collect())
    };
    find().unwrap_or_default()
}

pub(super) fn refuse_pickle(path: &Path) -> Result<()> {
    let is_named_so = path.extension().is_some_and(|end| PICKLES.iter().any(|it| end == *it));
    if is_named_so && TensorFile::open(path).is_err() {
        let reason = "PyTorch's own format cannot be read; convert it with safetensors.torch.save_file, or pass a JSON manifest of names and shapes";
        return Err(Error::file(path, reason));
    }
    Ok(())
}
