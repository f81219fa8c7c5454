//! Writes a checkpoint. Each rank streams its own file, and the first then writes the manifest.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde_json::{Map, json};
use sha2::{Digest, Sha256};

use super::disk::{self, DiskCall};
use super::folder::{PendingSave, cannot_write};
use super::key::Key;
use super::manifest::{Manifest, SavedFile};
use super::tensor_file::stored_as;
use super::{LocalTensor, PIECE, Part, Ranks};
use crate::{Device, Error, Result, Tensor};

/// Every rank gets an error if any has one. Only the first rank's `extra` counts.
pub(crate) fn save(
    target: &Path,
    held: &[LocalTensor],
    extra: Option<&[u8]>,
    inexact: bool,
    device: &Device,
    ranks: Ranks,
) -> Result<()> {
    let (manifest, rank) = (ranks.roll_call(held)?, ranks.all.rank());
    let pending =
        ranks.all.together((rank == 0).then(|| PendingSave::begin(target)).transpose())?;
    let saves = ranks.share(pending.as_ref().map(|pending| pending.save))?;
    let save = *saves.first().ok_or_else(|| Error::Plan("no rank leads the save".into()))?;

    let folder = save.folder(target);
    let file = entries(held, ranks.own.rank()).and_then(|entries| {
        let write = || write_entries(Writer::new(&folder, save.file_of(rank))?, &entries);
        (!entries.is_empty()).then(write).transpose()
    });
    let files = ranks.share(ranks.all.together(file)?)?;
    let inexact = !ranks.share(inexact.then_some(true))?.is_empty();
    // Ranks whose rounding is unknown share nothing, and pipeline stages may differ.
    let known = ranks.share(ranks.all.together(device.tensor_core())?)?;
    let is_common = known.len() == ranks.all.size() && known.iter().all_equal();
    let tensor_core = known.first().copied().filter(|_| is_common);
    let commit = |pending: PendingSave| {
        let extra = extra.map(|bytes| {
            let mut writer = Writer::new(&folder, save.extra_file())?;
            writer.write(bytes).and_then(|()| writer.finish())
        });
        let extra = extra.transpose()?;
        pending.commit(&Manifest { files, extra, inexact, tensor_core, ..manifest })
    };
    ranks.all.together(pending.map_or(Ok(()), commit))
}

/// What this rank writes. Replicas take the tensors in turn.
fn entries<'a>(held: &[LocalTensor<'a>], rank: usize) -> Result<Vec<(Key<'a>, &'a Tensor)>> {
    let mut entries = Vec::new();
    for (index, held) in held.iter().enumerate() {
        for Part { name: part, buffer, shape, sharding } in held.parts() {
            let block = sharding.block(&shape, rank)?;
            if block.len() > 0 && sharding.replica_and_piece(rank).0 == index % sharding.replicas()
            {
                entries.push((Key { part, name: &held.spec.name, block }, buffer));
            }
        }
    }
    // Wider types first, so that every entry is aligned for readers that map the file.
    entries.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().bytes()));
    Ok(entries)
}

/// The safetensors crate wants each tensor whole in memory, so the header is written here.
fn write_entries(mut writer: Writer, entries: &[(Key, &Tensor)]) -> Result<SavedFile> {
    let (mut header, mut end) = (Map::new(), 0);
    for (key, tensor) in entries {
        let (start, dtype) = (end, tensor.dtype());
        end += key.block.len() * dtype.bytes();
        let info =
            json!({"dtype": stored_as(dtype), "shape": key.shape(), "data_offsets": [start, end]});
        header.insert(key.to_string(), info);
    }
    let mut header = json!(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    writer.write(&(header.len() as u64).to_le_bytes())?;
    writer.write(&header)?;
    for (key, tensor) in entries {
        let len = key.block.len();
        for start in (0..len).step_by(PIECE) {
            writer.write(&tensor.read_run(start..len.min(start + PIECE))?)?;
        }
    }
    writer.finish()
}

struct Writer {
    name: String,
    path: PathBuf,
    file: File,
    hash: Sha256,
    bytes: u64,
}

impl Writer {
    fn new(folder: &Path, name: String) -> Result<Self> {
        let path = folder.join(&name);
        let file = disk::call(DiskCall::Create, &path, File::create_new);
        let file = file.map_err(|error| cannot_write(&path, error))?;
        Ok(Self { name, path, file, hash: Sha256::new(), bytes: 0 })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.hash.update(bytes);
        self.bytes += bytes.len() as u64;
        disk::call(DiskCall::Write, &self.path, |_| self.file.write_all(bytes))
            .map_err(|error| cannot_write(&self.path, error))
    }

    fn finish(self) -> Result<SavedFile> {
        disk::call(DiskCall::Sync, &self.path, |_| self.file.sync_all())
            .map_err(|error| cannot_write(&self.path, error))?;
        let sha256 = format!("{:x}", self.hash.finalize());
        Ok(SavedFile { name: self.name, bytes: self.bytes, sha256 })
    }
}
