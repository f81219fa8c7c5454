//! The manifest: what a checkpoint holds, and a digest of each of its files and of itself.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::LocalTensor;
use super::names::save_number;
use super::tensor_file::open_regular;
use crate::{DType, Error, Options, Result, Route, TensorCore, rule};

pub(super) const FILE: &str = "manifest.json";
pub(super) const FORMAT: &str = "orthostep-checkpoint";
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 1 << 30;

/// The same in every version.
#[derive(Deserialize)]
struct Envelope<'a> {
    format: String,
    version: u64,
    /// Of the text of `contents` without its white space, so that line endings do not matter.
    sha256: String,
    #[serde(borrow)]
    contents: &'a RawValue,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// Each distinct set once.
    pub options: Vec<Options>,
    pub tensors: Vec<SavedTensor>,
    /// One for each rank that had anything to write.
    pub files: Vec<SavedFile>,
    /// The command's tensors that no step touches, as they were in its weights file.
    pub extra: Option<SavedFile>,
    /// Whether any step so far was taken by kernels that round otherwise on purpose.
    #[serde(default)]
    pub inexact: bool,
    /// Whose rounding the run that saved it followed, if that is known.
    pub tensor_core: Option<TensorCore>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub route: String,
    /// An index into the manifest's.
    pub options: usize,
    pub steps: u64,
    pub weight: DType,
    /// The type of each state buffer by its name, and `None` for those of other rules.
    #[serde(flatten)]
    pub state: BTreeMap<String, Option<DType>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedFile {
    pub name: String,
    pub bytes: u64,
    pub sha256: String,
}

impl SavedTensor {
    pub(super) fn of(held: &LocalTensor, options: usize) -> Self {
        let (LocalTensor { spec, weight, state, .. }, names) = (held, rule::buffer_names());
        let dtype = |name| state.buffers().find(|it| it.0 == name).map(|it| it.1.dtype());
        Self {
            name: spec.name.clone(),
            shape: spec.shape.clone(),
            route: spec.route.to_string(),
            options,
            steps: state.steps,
            weight: weight.dtype(),
            state: names.into_iter().map(|name| (name.into(), dtype(name))).collect(),
        }
    }
}

impl SavedFile {
    /// Checks that the file is there, with its size.
    pub(super) fn find(&self, folder: &Path) -> Result<std::fs::File> {
        let (path, saved) = (folder.join(&self.name), self.bytes);
        if !path.exists() {
            return Err(Error::file(&path, "it is missing from the checkpoint"));
        }
        match open_regular(&path)? {
            (file, bytes) if bytes == saved => Ok(file),
            (_, bytes) => {
                let fate = if bytes < saved { "is cut short" } else { "has been altered" };
                Err(Error::file(&path, format!("it {fate}: it has {bytes} bytes, not {saved}")))
            }
        }
    }

    /// Checks its contents too.
    pub fn verify(&self, folder: &Path) -> Result<()> {
        let (path, mut hash) = (folder.join(&self.name), Sha256::new());
        let mut file = std::io::BufReader::with_capacity(1 << 20, self.find(folder)?);
        std::io::copy(&mut file, &mut hash).map_err(|error| Error::file(&path, error))?;
        if format!("{:x}", hash.finalize()) != self.sha256 {
            let reason = "it has been altered: its SHA-256 is not the manifest's";
            return Err(Error::file(&path, reason));
        }
        Ok(())
    }
}

impl Manifest {
    /// With its digest.
    pub fn read(folder: &Path) -> Result<(Self, String)> {
        let (path, mut text) = (folder.join(FILE), String::new());
        let refuse = |reason: String| Error::file(&path, reason);
        if !path.exists() {
            let reason = match folder.is_dir() {
                true => "its folder holds no checkpoint",
                false => "there is no such folder",
            };
            return Err(refuse(format!("it is missing: {reason}")));
        }
        let (file, _) = open_regular(&path)?;
        let damaged = |error: &dyn ToString| {
            refuse(format!("it is cut, altered or not a checkpoint's: {}", error.to_string()))
        };
        file.take(MAX_BYTES).read_to_string(&mut text).map_err(|error| damaged(&error))?;
        let envelope: Envelope = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| damaged(&error))?;
        if envelope.format != FORMAT {
            return Err(damaged(&format!("its format is {:?}", envelope.format)));
        }
        if envelope.version != VERSION {
            let version = envelope.version;
            let reason =
                format!("it has version {version}, and this release reads version {VERSION}");
            return Err(refuse(reason));
        }
        if digest(envelope.contents.get()) != envelope.sha256 {
            let reason = "it has been altered: its SHA-256 is not that of its contents";
            return Err(refuse(reason.into()));
        }
        let manifest: Self =
            serde_json::from_str(envelope.contents.get()).map_err(|error| damaged(&error))?;
        manifest.check().map_err(|error| damaged(&error))?;
        Ok((manifest, envelope.sha256))
    }

    /// A digest shows damage, but anyone can write a manifest with a good one.
    fn check(&self) -> Result<()> {
        self.options.iter().try_for_each(Options::validate)?;
        let mut names = HashSet::new();
        for SavedTensor { name, shape, route, options, steps, .. } in &self.tensors {
            crate::model::checked_len(name, shape).and(route.parse::<Route>())?;
            if *options >= self.options.len() || *steps >= 1 << 63 || !names.insert(name) {
                let reason = "it is listed twice, or with impossible steps or options";
                return Err(Error::tensor(name, reason));
            }
        }
        match self.all_files().find(|file| save_number(&file.name).is_none()) {
            Some(file) => Err(Error::file(Path::new(&file.name), "no save writes such a file")),
            None => Ok(()),
        }
    }

    pub(super) fn all_files(&self) -> impl Iterator<Item = &SavedFile> {
        self.files.iter().chain(&self.extra)
    }

    /// One entry a line.
    pub(super) fn to_text(&self) -> serde_json::Result<String> {
        fn list(items: &[impl Serialize]) -> serde_json::Result<String> {
            let lines = items.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
            Ok(format!("[\n    {}\n  ]", lines.join(",\n    ")))
        }
        let (options, tensors, files) =
            (list(&self.options)?, list(&self.tensors)?, list(&self.files)?);
        let extra = serde_json::to_string(&self.extra)?;
        let tensor_core = serde_json::to_string(&self.tensor_core)?;
        let contents = format!(
            "{{\n  \"options\": {options},\n  \"tensors\": {tensors},\n  \"files\": {files},\n  \"extra\": {extra},\n  \"inexact\": {},\n  \"tensor_core\": {tensor_core}\n}}",
            self.inexact
        );
        let sha256 = digest(&contents);
        Ok(format!(
            "{{\"format\": \"{FORMAT}\", \"version\": {VERSION},\n\"sha256\": \"{sha256}\",\n\"contents\": {contents}}}\n"
        ))
    }
}

fn digest(contents: &str) -> String {
    let hash = contents.split_ascii_whitespace().fold(Sha256::new(), Sha256::chain_update);
    format!("{:x}", hash.finalize())
}
