//! Reads a model's names and shapes from a manifest, a safetensors file or a folder of them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use serde::Deserialize;

use super::description::{Entry, Model};
use super::files::{TensorFile, files_in};
use crate::inspect::{checked_len, read_json, read_text};
use crate::{DType, Error, Result};

const INDEX: &str = "model.safetensors.index.json";

impl Model {
    /// A built-in name, or else a path.
    pub fn load(given: &str) -> Result<Self> {
        if let Some(model) = Self::built_in(given) {
            return Ok(model);
        }
        let path = Path::new(given);
        let tensors = if path.is_dir() {
            shards(path)?.iter().map(|shard| headers(shard)).collect::<Result<Vec<_>>>()?.concat()
        } else if !path.exists() {
            let names = Self::BUILT_IN.join(", ");
            let reason = format!("'{given}' is neither a file, a folder nor one of {names}");
            return Err(Error::option("model", reason));
        } else if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
            manifest(path)?
        } else {
            headers(path)?
        };

        let mut names = BTreeSet::new();
        for Entry { name, shape, .. } in &tensors {
            checked_len(name, shape).map_err(|error| Error::file(path, error))?;
            if !names.insert(name) {
                return Err(Error::file(path, format!("tensor {name} is there twice")));
            }
        }
        if tensors.is_empty() {
            return Err(Error::file(path, "it has no floating-point tensors"));
        }
        Ok(Self { tensors })
    }
}

/// The files that the folder's index names, or without one, all its safetensors files.
fn shards(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    if folder.join(INDEX).exists() {
        let index: Index = read_json(&folder.join(INDEX))?;
        return Ok(index.weight_map.values().map(|file| folder.join(file)).collect());
    }
    files_in(folder, "safetensors").map_err(|error| Error::file(folder, error))
}

/// Integer tensors are buffers, not parameters. Floats narrower than f32 are trained as bf16.
fn headers(path: &Path) -> Result<Vec<Entry>> {
    let file = TensorFile::open(path)?;
    let entries = file.tensors().into_iter().filter_map(|(name, info)| {
        let dtype = match info.dtype {
            Dtype::F32 | Dtype::F64 => DType::F32,
            Dtype::BF16 | Dtype::F16 | Dtype::F8_E4M3 | Dtype::F8_E5M2 => DType::Bf16,
            _ => return None,
        };
        Some(Entry { dtype, ..Entry::new(name, &info.shape) })
    });
    Ok(entries.collect())
}

/// An object from names to shapes. A map would lose its order, and hide a name given twice.
fn manifest(path: &Path) -> Result<Vec<Entry>> {
    let wanted = r#"an object of names and shapes, such as {"mlp.up.weight": [3072, 768]}"#;
    let text = read_text(path)?;
    let mut parser = serde_json::Deserializer::from_str(&text);
    let pairs = tuple_vec_map::deserialize(&mut parser).and_then(|all| parser.end().map(|()| all));
    let pairs = pairs.map_err(|error| Error::file(path, format!("{error}; give {wanted}")))?;
    let entry = |(name, value): (String, serde_json::Value)| {
        let reason = format!("tensor {name} needs a shape such as [3072, 768], not {value}");
        Ok(Entry::new(name, &Vec::deserialize(value).map_err(|_| Error::file(path, reason))?))
    };
    pairs.into_iter().map(entry).collect()
}
