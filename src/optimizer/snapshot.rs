//! A copy of one rank's weights and state in host memory.

use std::collections::HashMap;

use super::Optimizer;
use crate::checkpoint::LocalTensor;
use crate::device::host;
use crate::error::HOST;
use crate::plan::TensorSpec;
use crate::{Device, Error, Options, Result, State, Tensor};

/// What [`Optimizer::snapshot`] copied. Later steps do not change it.
#[derive(Clone, Debug)]
pub struct Snapshot {
    tensors: Vec<Copied>,
    by_name: HashMap<String, usize>,
    options: Vec<Options>,
    inexact: bool,
}

#[derive(Clone, Debug)]
struct Copied {
    /// All that must be the same wherever it is restored.
    description: String,
    weight: Tensor,
    state: State,
}

impl Snapshot {
    /// The rank's block of a weight, and its state, on the CPU. A tied weight has its first name.
    pub fn get(&self, name: &str) -> Option<(&Tensor, &State)> {
        let copied = &self.tensors[*self.by_name.get(name)?];
        Some((&copied.weight, &copied.state))
    }
}

impl Optimizer {
    /// Copies this rank's weights, state, step counts and options to the host, once the steps so far
    /// are done. Other ranks take no part.
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.check_trusted()?;
        let held = self.rank.held();
        let all = held.iter().flat_map(|held| buffers(held.weight, held.state));
        host::require_bytes(HOST, all.map(|it| it.len() * it.dtype().bytes()).sum(), "")?;
        let cpu = Device::cpu();
        let copy = |it: &Tensor| Tensor::from_bytes(&cpu, it.dtype(), it.shape(), &it.to_bytes()?);
        let of_tensor = |(held, description): (&LocalTensor, String)| {
            let all = held.state.all.iter().map(|(buffer, tensor)| Ok((*buffer, copy(tensor)?)));
            let state = State::new(all.collect::<Result<_>>()?, held.state.steps)?;
            Ok(Copied { description, weight: copy(held.weight)?, state })
        };
        let tensors = held.iter().zip(self.descriptions()).map(of_tensor).collect::<Result<_>>()?;
        let by_name = held.iter().map(|held| held.spec.name.clone()).zip(0..).collect();
        Ok(Snapshot { tensors, by_name, options: self.options().into(), inexact: self.inexact })
    }

    /// Goes back to a snapshot of this rank under this layout, whatever its backend and offload mode.
    /// Any other is refused and changes nothing. Every rank must restore its own.
    pub fn restore(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.allocate_state().and_then(|()| self.rank.write_back_all())?;
        let (own, groups) =
            (self.descriptions(), |count: usize| format!("{count} groups and no more tensors"));
        let theirs = snapshot.tensors.iter().map(|copied| copied.description.clone());
        let theirs = theirs.chain([groups(snapshot.options.len())]);
        let mut pairs = theirs.zip(own.into_iter().chain([groups(self.options().len())]));
        if let Some((theirs, own)) = pairs.find(|(theirs, own)| theirs != own) {
            let reason = format!("it has {theirs}, but the optimizer has {own}");
            return Err(Error::option("snapshot", reason));
        }
        let written =
            self.rank.held().iter().zip(&snapshot.tensors).try_for_each(|(held, copied)| {
                let mut pairs =
                    buffers(held.weight, held.state).zip(buffers(&copied.weight, &copied.state));
                pairs.try_for_each(|(own, copy)| own.write_bytes(&copy.to_bytes()?))
            });
        let steps = snapshot.tensors.iter().map(|copied| copied.state.steps).collect();
        self.inexact |= snapshot.inexact;
        self.finish_loading(written, steps, snapshot.options.clone())
    }

    fn descriptions(&self) -> Vec<String> {
        let describe = |(LocalTensor { spec, weight, state, .. }, group): (LocalTensor, &usize)| {
            let types = Vec::from_iter(buffers(weight, state).map(|it| it.dtype().name()));
            let TensorSpec { name, shape, route, sharding, .. } = spec;
            let place = format!("group {group}, rank {} of {sharding}", self.world.rank());
            format!("tensor {name} ({} {shape:?}, {route}, {place})", types.join("/"))
        };
        self.rank.held().into_iter().zip(&self.rank.table.groups).map(describe).collect()
    }
}

fn buffers<'a>(weight: &'a Tensor, state: &'a State) -> impl Iterator<Item = &'a Tensor> {
    [weight].into_iter().chain(state.buffers().map(|(_, buffer)| buffer))
}
