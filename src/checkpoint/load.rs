//! Reads a checkpoint into any layout. Everything is checked, on all ranks, before anything is written.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::key::Key;
use super::manifest::{self, Manifest, SavedTensor};
use super::tensor_file::{TensorFile, dtype_of};
use super::{LocalTensor, PIECE, Part, Ranks, WEIGHT};
use crate::{Block, DType, Error, Options, Result, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LoadScope {
    Everything,
    Weights,
}

/// A checkpoint that has been found whole, and to be of this model.
pub(crate) struct Reader<'a> {
    /// For each tensor that is held: its options and its steps.
    pub saved: Vec<(Options, u64)>,
    pub inexact: bool,
    /// Each buffer to fill, with the whole shape and the rank's block.
    targets: Vec<Target<'a>>,
}

struct Target<'a> {
    buffer: &'a Tensor,
    shape: Vec<usize>,
    block: Block,
    /// The saved blocks that may have some of it: each one's file, and its first byte there.
    sources: Vec<(Block, Arc<TensorFile>, usize)>,
    /// The elements of all the saved blocks.
    found: usize,
}

impl<'a> Reader<'a> {
    /// Every rank gets an error if any has one. Ranks take the files' digests in turn.
    pub fn open(
        folder: &Path,
        held: &[LocalTensor<'a>],
        scope: LoadScope,
        ranks: Ranks,
    ) -> Result<Self> {
        let model = ranks.roll_call(held)?;
        let verified = Manifest::read(folder).and_then(|(manifest, digest)| {
            compare(&manifest, &model, scope).map_err(|error| {
                Error::file(folder, format!("it is a checkpoint of a different model: {error}"))
            })?;
            manifest.all_files().try_for_each(|file| file.find(folder).map(drop))?;
            for file in manifest.all_files().skip(ranks.all.rank()).step_by(ranks.all.size()) {
                file.verify(folder)?;
            }
            Ok((manifest, digest))
        });
        let fingerprint =
            |(_, sum): &_| vec![format!("{scope:?} of the checkpoint with digest {sum}")];
        let (manifest, _) = ranks.all.agree_on(verified, fingerprint)?;
        ranks.all.together(Self::index(folder, &manifest, held, scope, ranks.own.rank()))
    }

    fn index(
        folder: &Path,
        manifest: &Manifest,
        held: &[LocalTensor<'a>],
        scope: LoadScope,
        rank: usize,
    ) -> Result<Self> {
        let tensors: HashMap<&str, &SavedTensor> =
            manifest.tensors.iter().map(|t| (t.name.as_str(), t)).collect();
        let (mut saved, mut targets, mut places) = (Vec::new(), Vec::new(), HashMap::new());
        for held in held {
            let name = held.spec.name.as_str();
            let tensor =
                tensors.get(name).ok_or_else(|| Error::tensor(name, "it was not saved"))?;
            saved.push((manifest.options[tensor.options].clone(), tensor.steps));
            let wanted = |part: &Part| scope == LoadScope::Everything || part.name == WEIGHT;
            let parts = held.parts().into_iter().filter(wanted);
            for Part { name: part, buffer, shape, sharding } in parts {
                places.insert((part, name), targets.len());
                let block = sharding.block(&shape, rank)?;
                targets.push(Target { buffer, shape, block, sources: Vec::new(), found: 0 });
            }
        }

        for path in manifest.files.iter().map(|file| folder.join(&file.name)) {
            let file = Arc::new(TensorFile::open(&path)?);
            for (text, info) in file.tensors() {
                let misfit =
                    || Error::file(&path, format!("entry {text} does not fit the manifest"));
                let key = Key::parse(&text).ok_or_else(misfit)?;
                let Some(&place) = places.get(&(key.part, key.name)) else { continue };
                let target = &mut targets[place];
                let alike = (dtype_of(info.dtype), &info.shape)
                    == (Some(target.buffer.dtype()), &key.shape());
                if !alike || !key.block.fits(&target.shape) {
                    return Err(misfit());
                }
                target.found += key.block.len();
                if key.block.may_meet(&target.block, &target.shape) {
                    target.sources.push((key.block, file.clone(), info.data_offsets.0));
                }
            }
        }
        for ((part, name), at) in places {
            let Target { shape, found, .. } = &targets[at];
            if *found != shape.iter().product::<usize>() {
                let reason = format!(
                    "its files have {found} elements of the {part} of {name}, whose shape is {shape:?}"
                );
                return Err(Error::file(&folder.join(manifest::FILE), reason));
            }
        }
        Ok(Self { saved, inexact: manifest.inexact, targets })
    }

    /// Fills this rank's buffers, a piece at a time. It fails only if the disk or the device does.
    pub fn read(&self) -> Result<()> {
        for target in &self.targets {
            let (memory, len) = (target.buffer.memory(), target.block.len());
            memory.begin_change(memory.device())?;
            for start in (0..len).step_by(PIECE) {
                target.buffer.write_run(start, &target.piece(start..len.min(start + PIECE))?)?;
            }
        }
        Ok(())
    }
}

impl Target<'_> {
    /// The bytes of a run of the rank's block.
    fn piece(&self, elements: Range<usize>) -> Result<Vec<u8>> {
        let Self { shape, block, .. } = self;
        let size = self.buffer.dtype().bytes();
        let mut bytes = vec![0; elements.len() * size];
        let reach = block.whole_index(shape, elements.start)
            ..block.whole_index(shape, elements.end - 1) + 1;
        for (saved, file, first_byte) in &self.sources {
            let wanted = saved.local(shape, reach.clone());
            for start in wanted.clone().step_by(PIECE) {
                let end = wanted.end.min(start + PIECE);
                let read = file.read(first_byte + start * size..first_byte + end * size)?;
                let mut done = 0;
                for run in saved.runs(shape, start..end) {
                    let own = block.local(shape, run.clone());
                    let mut to = (own.start - elements.start) * size;
                    for common in block.runs(shape, own) {
                        let (from, len) =
                            ((done + common.start - run.start) * size, common.len() * size);
                        bytes[to..to + len].copy_from_slice(&read[from..from + len]);
                        to += len;
                    }
                    done += run.len();
                }
            }
        }
        Ok(bytes)
    }
}

/// The first way in which the model is not the one that was saved.
fn compare(saved: &Manifest, model: &Manifest, scope: LoadScope) -> Result<()> {
    let by_name: HashMap<&String, &SavedTensor> =
        saved.tensors.iter().map(|t| (&t.name, t)).collect();
    let facts = |tensor: &SavedTensor, other: &SavedTensor| {
        let mut facts = vec![format!("shape {:?}", tensor.shape)];
        facts.extend((scope == LoadScope::Everything).then(|| format!("route {}", tensor.route)));
        facts.push(format!("{} {WEIGHT}", tensor.weight));
        let names: BTreeSet<_> = tensor.state.keys().chain(other.state.keys()).collect();
        for name in names.into_iter().filter(|_| scope == LoadScope::Everything) {
            let dtype = tensor.state.get(name).copied().flatten();
            facts.push(format!("{} {name}", dtype.map_or("no", DType::name)));
        }
        facts
    };
    for tensor in &model.tensors {
        let refuse = |reason: String| Error::tensor(&tensor.name, reason);
        let other = by_name.get(&tensor.name).ok_or_else(|| refuse("it was not saved".into()))?;
        let mut pairs = facts(other, tensor).into_iter().zip(facts(tensor, other));
        if let Some((there, here)) = pairs.find(|(there, here)| there != here) {
            return Err(refuse(format!("it was saved with {there}, but has {here} here")));
        }
    }
    let names: HashSet<&String> = model.tensors.iter().map(|tensor| &tensor.name).collect();
    match saved.tensors.iter().find(|tensor| !names.contains(&tensor.name)) {
        Some(extra) => Err(Error::tensor(&extra.name, "it was saved, but is not here")),
        None => Ok(()),
    }
}
