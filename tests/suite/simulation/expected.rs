//! What the oracle says that a rank must hold after any number of steps.

use std::sync::OnceLock;

use orthostep::lab::{Array, Entry, Problem, RunResult, reference};
use orthostep::{Layout, Optimizer, Placement, Sharding, Tensor};

use super::scenario::MAX_STEPS;

pub struct Expected<'a> {
    pub problem: &'a Problem,
    /// By the number of steps.
    results: [OnceLock<RunResult>; MAX_STEPS + 1],
}

/// One rank's block of one weight.
pub struct Shard<'a> {
    pub entry: &'a Entry,
    pub sharding: Sharding,
    /// Within its pipeline stage.
    rank: usize,
    pub weight: Tensor,
}

impl<'a> Expected<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        Self { problem, results: Default::default() }
    }

    pub fn after(&self, steps: usize) -> &RunResult {
        self.results[steps].get_or_init(|| {
            let mut problem = self.problem.clone();
            problem.steps.truncate(steps);
            reference::run(&problem, true).unwrap()
        })
    }

    /// A rank's weights before any step. They are the caller's, so no fault can refuse their memory.
    pub fn shards(&self, layout: &Layout, rank: usize) -> Vec<Shard<'a>> {
        let (model, size) = (&self.problem.model, layout.stage_size());
        let placed = model.tensors.iter().zip(model.place(layout).unwrap());
        let own = placed.filter(|(_, place)| place.stage == rank / size);
        own.map(|(entry, place)| {
            let (sharding, rank) = (place.sharding, rank % size);
            let block = sharding.block(&entry.shape, rank).unwrap();
            let weight = self.problem.weight(entry).unwrap().block(&block);
            Shard {
                entry,
                sharding,
                rank,
                weight: weight.upload(&orthostep::Device::cpu()).unwrap(),
            }
        })
        .collect()
    }

    /// Compares weights, state and step counts, bit for bit.
    pub fn compare(&self, it: &Optimizer, shards: &[Shard], steps: usize) -> Result<(), String> {
        for shard in shards {
            let name = &shard.entry.name;
            let (whole, state) = (&self.after(steps).tensors[name], it.state(name));
            let require = |holds: bool, part: &str| match holds {
                true => Ok(()),
                false => Err(format!("{part} of {name}: not the oracle's after {steps} steps")),
            };
            let is_equal = |own, whole| Array::download(own).unwrap() == shard.block_of(whole);
            require(is_equal(&shard.weight, &whole.weight), "weight")?;
            require(state.map_or(0, |state| state.steps) == whole.steps, "step count")?;
            // State that is deferred does not exist yet.
            let Some(state) = state else { continue };
            require(state.buffers().count() == whole.buffers.len(), "buffers")?;
            for (part, buffer) in state.buffers() {
                let equal = match part.starts_with("variance_") {
                    true => {
                        Array::download(buffer).unwrap() == shard.lines_of(&whole.buffers[part])
                    }
                    false => is_equal(buffer, &whole.buffers[part]),
                };
                require(equal, part)?;
            }
        }
        Ok(())
    }
}

impl Shard<'_> {
    /// Of anything that is shaped like the whole weight.
    pub fn block_of(&self, whole: &Array) -> Array {
        whole.block(&self.sharding.block(&whole.shape, self.rank).unwrap())
    }

    /// Of NorMuon's buffer. A stack's axes are sharded as the weight's are, and the last is whole.
    fn lines_of(&self, whole: &Array) -> Array {
        let kept = |placement: &Placement| match *placement {
            Placement::Shard(dimension) | Placement::StridedShard { dimension, .. }
                if dimension + 1 < whole.shape.len() =>
            {
                *placement
            }
            _ => Placement::Replicate,
        };
        let placements: Vec<_> = self.sharding.placements().iter().map(kept).collect();
        let sharding = Sharding::new(self.sharding.mesh(), &placements).unwrap();
        whole.block(&sharding.block(&whole.shape, self.rank).unwrap())
    }
}
