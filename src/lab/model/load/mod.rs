//! Reads a model's names, shapes and types from a manifest, a safetensors file or a folder of them.

mod shards;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::description::{Entry, Model, check_count};
use super::files::TensorFile;
use crate::inspect::{checked_len, read_text, require};
use crate::{DType, Error, Result};
use shards::Shards;

impl Model {
    /// A built-in name, or else a path.
    pub fn load(given: &str) -> Result<Self> {
        if let Some(model) = Self::built_in(given) {
            return Ok(model);
        }
        let path = Path::new(given);
        let tensors = if let Some(shards) = Shards::of(path)? {
            headers(&shards.open()?)?
        } else if !path.exists() {
            let names = Self::BUILT_IN.join(", ");
            let reason = format!("'{given}' is neither a file, a folder nor one of {names}");
            return Err(Error::option("model", reason));
        } else if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
            manifest(path)?
        } else {
            shards::refuse_pickle(path)?;
            headers(&[TensorFile::open_model(path)?])?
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

    /// The files and folders that [`Self::load`] takes the model from.
    pub fn sources(given: &str) -> Result<Vec<PathBuf>> {
        if Self::BUILT_IN.contains(&given) {
            return Ok(Vec::new());
        }
        let path = Path::new(given);
        let Some(shards) = Shards::of(path)? else { return Ok(vec![path.into()]) };
        let index_folder =
            path.parent().filter(|_| path.is_file()).map(|it| Path::new(".").join(it));
        Ok(shards.files.into_keys().chain([path.into()]).chain(index_folder).collect())
    }
}

/// Integer tensors are buffers, not parameters. Floats narrower than f32 are trained as bf16.
fn headers(files: &[TensorFile]) -> Result<Vec<Entry>> {
    let floats = files.iter().flat_map(TensorFile::tensors).filter_map(|(name, info)| {
        let dtype = match info.dtype {
            Dtype::F32 | Dtype::F64 => DType::F32,
            Dtype::BF16 | Dtype::F16 | Dtype::F8_E4M3 | Dtype::F8_E5M2 => DType::Bf16,
            _ => return None,
        };
        Some((name, &info.shape, dtype))
    });
    let floats = Vec::from_iter(floats);
    check_count(floats.len())?;
    Ok(floats
        .into_iter()
        .map(|(name, shape, dtype)| Entry { dtype, ..Entry::new(name, shape) })
        .collect())
}

/// What a manifest may have in place of a bare shape.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Described {
    shape: Vec<usize>,
    dtype: Option<DType>,
    route: Option<String>,
}

impl Described {
    fn entry(name: &str, value: &serde_json::Value) -> Result<Entry, Box<dyn std::error::Error>> {
        let Self { shape, dtype, route } = Self::deserialize(value)?;
        let entry = Entry { dtype: dtype.unwrap_or(DType::F32), ..Entry::new(name, &shape) };
        require("dtype", entry.dtype, entry.dtype != DType::F16, "f32 or bf16")?;
        let Some(route) = route else { return Ok(entry) };
        Ok(Entry { route: route.parse()?, reason: "the manifest", is_declared: true, ..entry })
    }
}

/// An object from names to shapes. A map would lose its order, and hide a name given twice.
fn manifest(path: &Path) -> Result<Vec<Entry>> {
    let wanted = r#"an object of names and shapes, such as {"mlp.up.weight": [3072, 768]}"#;
    let text = read_text(path)?;
    let refuse = |error| Error::file(path, format!("{error}; give {wanted}"));
    check_count(pairs::<IgnoredAny, IgnoredAny>(&text).map_err(refuse)?.len())?;
    let pairs = pairs::<String, serde_json::Value>(&text).map_err(refuse)?;
    let is_tensor = |value: &serde_json::Value| value.is_array() || value.get("shape").is_some();
    let has = |key: &str| pairs.iter().any(|(name, value)| name == key && !is_tensor(value));
    if has("model_type")
        || has("_class_name")
        || path.ends_with("config.json") && !pairs.iter().all(|(_, value)| is_tensor(value))
    {
        let reason = "a model's configuration does not list its tensors; pass the folder with its safetensors files, or a manifest from orthostep.write_manifest";
        return Err(Error::file(path, reason));
    }
    let entry = |(name, value): (String, serde_json::Value)| {
        if value.is_object() {
            let refuse = |error| Error::file(path, format!("tensor {name}: {error}"));
            return Described::entry(&name, &value).map_err(refuse);
        }
        let refuse = |_| {
            Error::file(
                path,
                format!("tensor {name} needs a shape such as [3072, 768], not {value}"),
            )
        };
        let shape = Vec::deserialize(&value).map_err(refuse)?;
        Ok(Entry::new(name, &shape))
    };
    pairs.into_iter().map(entry).collect()
}

fn pairs<'a, K: Deserialize<'a>, V: Deserialize<'a>>(
    text: &'a str,
) -> serde_json::Result<Vec<(K, V)>> {
    let mut parser = serde_json::Deserializer::from_str(text);
    tuple_vec_map::deserialize(&mut parser).and_then(|all| parser.end().map(|()| all))
}
