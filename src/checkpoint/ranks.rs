//! The ranks that share a checkpoint: one optimizer's, or with a guard group, several optimizers'.

use std::collections::{HashMap, HashSet};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::LocalTensor;
use super::manifest::{Manifest, SavedTensor};
use crate::transport::ProcessGroup;
use crate::{Error, Options, Result};

#[derive(Clone, Copy)]
pub(crate) struct Ranks<'a> {
    /// This optimizer's.
    pub own: &'a ProcessGroup,
    pub all: &'a ProcessGroup,
}

impl Ranks<'_> {
    /// The values of the ranks that have one, in rank order.
    pub fn share<T: Serialize + DeserializeOwned>(&self, value: Option<T>) -> Result<Vec<T>> {
        let garbled =
            |error| Error::Transport(format!("the ranks are not making the same call: {error}"));
        let texts = self.all.share(&serde_json::to_string(&value).map_err(garbled)?)?;
        let parse = |text: &String| serde_json::from_str::<Option<T>>(text).map_err(garbled);
        texts.iter().filter_map(|text| parse(text).transpose()).collect()
    }

    /// The options and tensors of all the optimizers, as a manifest with no files.
    pub(super) fn roll_call(&self, held: &[LocalTensor]) -> Result<Manifest> {
        let own = || Manifest::of(held.iter().map(|held| (SavedTensor::of(held, 0), held.options)));
        let optimizers = self.share((self.own.rank() == 0).then(|| (self.own.size(), own())))?;
        if optimizers.iter().map(|(size, _)| size).sum::<usize>() != self.all.size() {
            let reason = "for a checkpoint, it must hold every rank of its optimizers";
            return Err(Error::option("guard group", reason));
        }
        let (mut all, mut names) = (Vec::new(), HashSet::new());
        for (_, Manifest { options, tensors, .. }) in &optimizers {
            for tensor in tensors {
                if !names.insert(&tensor.name) {
                    let reason = "two optimizers of the guard group have this name";
                    return Err(Error::tensor(&tensor.name, reason));
                }
                all.push((tensor.clone(), &options[tensor.options]));
            }
        }
        Ok(Manifest::of(all))
    }
}

impl Manifest {
    /// Lists each distinct set of options once.
    fn of<'a>(tensors: impl IntoIterator<Item = (SavedTensor, &'a Options)>) -> Self {
        let (mut manifest, mut indices) = (Self::default(), HashMap::new());
        for (tensor, options) in tensors {
            let index = *indices.entry(format!("{options:?}")).or_insert_with(|| {
                manifest.options.push(options.clone());
                manifest.options.len() - 1
            });
            manifest.tensors.push(SavedTensor { options: index, ..tensor });
        }
        manifest
    }
}
