//! Checkpoints, as the optimizer offers them.

use std::path::Path;

use super::{Optimizer, Rank};
use crate::checkpoint::manifest::Manifest;
use crate::checkpoint::{self, LoadScope, LocalTensor, Ranks, Reader};
use crate::memory::Store;
use crate::plan::{StateMap, TensorSpec};
use crate::{Error, Options, Reason, Result, Route};

impl Optimizer {
    /// Writes the weights, master weights, state, step counts and options to a folder that all ranks
    /// share, in place of any checkpoint there. If this fails, the folder holds that one whole, or if
    /// it fails at the very end, the new one.
    ///
    /// Every rank must call it, and with a guard group every rank of that, which gives one checkpoint
    /// for all its optimizers. A failure on any is an error on all.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.save_with(folder.as_ref(), None)
    }

    /// With a file of the command's own in it.
    pub(crate) fn save_with(&self, folder: &Path, extra: Option<&[u8]>) -> Result<()> {
        self.ranks().all.together(self.check_trusted())?;
        let device = &self.rank.programs.engine.device;
        checkpoint::save(folder, &self.rank.held(), extra, self.inexact, device, self.ranks())
    }

    /// Replaces all that [`Self::save`] writes, whatever layout, backend and offload mode wrote it.
    /// A damaged checkpoint, or one of other tensors, routes or types, is refused and changes nothing.
    /// The same ranks must call it as for a save.
    ///
    /// The built-in rules may have changed since the save. A tensor that they routed takes the route
    /// that it was saved with, and earlier views of any [`State`](crate::State) are then left behind.
    pub fn load(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        let allocated = self.allocate_state().and_then(|()| self.rank.write_back_all());
        let (folder, ranks, rank) = (folder.as_ref(), self.ranks(), &self.rank);
        let rerouted =
            ranks.all.together(allocated.and_then(|()| rank.with_saved_routes(folder)))?;
        let held = rerouted.as_ref().map_or_else(|| rank.held(), |it| rank.held_in(&it.0, &it.1));
        let reader = Reader::open(folder, &held, LoadScope::Everything, ranks)?;
        let options = rank.options_by_group(&reader.saved);
        let options = ranks.all.together(options.map_err(|error| Error::file(folder, error)))?;
        let steps: Vec<u64> = reader.saved.iter().map(|&(_, steps)| steps).collect();
        // No checkpoint has the padding, which may lie where other state was.
        let cleared = rerouted.iter().try_for_each(|(_, store)| store.clear());
        let read = ranks.all.together(cleared.and_then(|()| reader.read()));
        self.inexact = reader.inexact || rank.settings.inexact;
        if let Some(rerouted) = rerouted {
            (self.rank.table.specs, self.rank.store) = rerouted;
            self.rank.programs.forget();
        }
        self.finish_loading(read, steps, options)
    }

    /// Replaces the weights alone, and widens them into their master copies. The state, its step counts
    /// and the options stay, and need not be like the checkpoint's.
    pub fn load_weights(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        let allocated = self.allocate_state().and_then(|()| self.rank.write_back_all());
        self.ranks().all.together(allocated)?;
        let reader =
            Reader::open(folder.as_ref(), &self.rank.held(), LoadScope::Weights, self.ranks())?;
        let read = self.ranks().all.together(reader.read().and_then(|()| self.rank.fill_masters()));
        self.inexact |= reader.inexact;
        read.map_err(|error| self.broken.insert(stopped_part_way(&error)).clone())
    }

    /// Widens the weights into their master copies. Call it after writing to weights that have them,
    /// or the next step would undo that. With [`Settings::follow_weights`](crate::Settings) only a
    /// reader of the master copies needs it, and elements that were not written keep their precision.
    pub fn refresh_masters(&mut self) -> Result<()> {
        self.rank.write_back_all()?;
        let rank = &self.rank;
        if rank.settings.follow_weights { rank.follow_weights() } else { rank.fill_masters() }
    }

    /// Waits for the steps so far, and fails if one of them may have stopped part-way.
    pub(super) fn check_trusted(&self) -> Result<()> {
        if !self.rank.has_state() {
            return Err(Error::option("defer_state", "there is no state yet; call allocate_state"));
        }
        self.broken.clone().map_or_else(|| self.synchronize(), Err)
    }

    /// Once every buffer has been overwritten, or that has failed.
    pub(super) fn finish_loading(
        &mut self,
        written: Result<()>,
        steps: Vec<u64>,
        options: Vec<Options>,
    ) -> Result<()> {
        self.broken = written.err().map(|error| stopped_part_way(&error));
        self.broken.clone().map_or(Ok(()), Err)?;
        self.rank.store.states.iter_mut().zip(steps).for_each(|(state, steps)| state.steps = steps);
        options.into_iter().enumerate().try_for_each(|(group, options)| {
            // The buffers fit, so the options that decide them can differ only where they have no effect.
            self.set_options(group, options.with_state_of(&self.options()[group]))
        })
    }

    fn ranks(&self) -> Ranks<'_> {
        Ranks { own: &self.world, all: self.guard_group.as_ref().unwrap_or(&self.world) }
    }
}

fn stopped_part_way(cause: &Error) -> Error {
    let reason = format!("{cause}; it stopped part-way, so weights and state cannot be trusted");
    Error::driver("loading", reason)
}

impl Rank {
    pub(super) fn held(&self) -> Vec<LocalTensor<'_>> {
        self.held_in(&self.table.specs, &self.store)
    }

    fn held_in<'a>(&'a self, specs: &'a [TensorSpec], store: &'a Store) -> Vec<LocalTensor<'a>> {
        let of_tensor = |tensor| LocalTensor {
            spec: &specs[tensor],
            options: self.table.options_of(tensor),
            weight: &self.table.weights[tensor],
            state: &store.states[tensor],
        };
        (0..specs.len()).map(of_tensor).collect()
    }

    /// The tensors with the routes that the rules once gave them, and room for their state. `None` if
    /// no route has changed. Whatever is wrong with the checkpoint is left for its reader to report.
    fn with_saved_routes(&self, folder: &Path) -> Result<Option<(Vec<TensorSpec>, Store)>> {
        let (Self { table, settings, programs, .. }, mut specs) = (self, None);
        let is_given = |reason| matches!(reason, Reason::Override | Reason::Experts);
        for saved in Manifest::read(folder).map(|read| read.0.tensors).unwrap_or_default() {
            let tensor = table.find(&saved.name).filter(|&tensor| !is_given(table.reasons[tensor]));
            let (Some(tensor), Ok(route @ (Route::AdamW | Route::Matrix | Route::Stack))) =
                (tensor, saved.route.parse())
            else {
                continue;
            };
            let TensorSpec { name, shape, sharding, route: own, .. } = &table.specs[tensor];
            if route != *own && route.matrices(name, shape).is_ok() {
                let (dtype, options) = (table.weights[tensor].dtype(), table.options_of(tensor));
                let spec = TensorSpec::new(name, shape, dtype, route, sharding.clone(), options);
                specs.get_or_insert_with(|| table.specs.clone())[tensor] = spec;
            }
        }
        let Some(specs) = specs else { return Ok(None) };
        let map = StateMap::new(
            &specs,
            table.rank,
            |at| table.weights[at].shape().into(),
            settings.offload,
        );
        Ok(Some((specs, self.store.overlaid(&programs.engine.device, &map)?)))
    }

    /// From each tensor's saved options. A group with no tensors keeps its own.
    fn options_by_group(&self, saved: &[(Options, u64)]) -> Result<Vec<Options>> {
        let (mut options, specs) = (self.table.options.clone(), &self.table.specs);
        let mut firsts = vec![None; options.len()];
        for (tensor, (&group, (own, _))) in self.table.groups.iter().zip(saved).enumerate() {
            let first = *firsts[group].get_or_insert(tensor);
            if *own != saved[first].0 {
                let first = &specs[first].name;
                let reason =
                    format!("it was saved with other options than {first}, but is in its group");
                return Err(Error::tensor(&specs[tensor].name, reason));
            }
            options[group] = own.clone();
        }
        Ok(options)
    }
}
