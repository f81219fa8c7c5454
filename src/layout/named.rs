//! The layouts that have names, such as `hsdp2x4_ep2`.

use std::str::FromStr;

use itertools::Itertools;

use super::{MAX_RANKS, Placement, Sharding, split};
use crate::model::{Route, parts};
use crate::{Error, Result};

const FORMS: &str = "single, dpN, fsdpN, hsdpRxS or zeroN, with optional _epE and _tpT after it \
                     and ppP_ before it";
/// Tensor parallelism splits these along their inputs, and other matrices along their outputs.
const ROW_PARALLEL: [&str; 4] = ["wo", "o_proj", "w2", "down_proj"];
const INPUT_EMBEDDINGS: [&str; 5] = ["embed_tokens", "tok_embeddings", "embeddings", "wte", "wpe"];

/// A rule that gives every tensor of a model its sharding. Parse one from its name.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{name}")]
pub struct Layout {
    name: String,
    stages: usize,
    replicas: Option<usize>,
    shards: Option<usize>,
    flat: bool,
    experts: Option<usize>,
    tensor: Option<usize>,
}

impl Layout {
    /// The number of pipeline stages. Each has its own ranks and its own optimizer.
    pub fn stages(&self) -> usize {
        self.stages
    }

    /// The number of ranks in one stage.
    pub fn stage_size(&self) -> usize {
        [self.replicas, self.shards, self.tensor].iter().flatten().product()
    }

    /// The number of ranks in all stages. Stage 0 has the first ones.
    pub fn world_size(&self) -> usize {
        self.stages * self.stage_size()
    }

    /// The same without its `_ep`. `None` if it has none.
    pub(crate) fn without_experts(&self) -> Option<Self> {
        self.experts?;
        let name = self.name.replace("hsdp_ep2", "hsdp2x4");
        let name = name.split('_').filter(|word| !word.starts_with("ep")).join("_");
        Some(Self { name, experts: None, ..*self })
    }

    /// Each tensor's stage. The layers present are split as `Shard` splits; input embeddings go to
    /// the first stage, and other tensors outside a layer to the last.
    pub fn assign_stages(&self, names: &[&str]) -> Vec<usize> {
        let layer = |name: &str| parts(name).iter().find_map(|part| part.parse::<u64>().ok());
        let layers = names.iter().filter_map(|name| layer(name)).sorted().dedup().collect_vec();
        let per_stage = split(0..layers.len(), self.stages, 0).len();
        let stage = |name: &&str| match layer(name) {
            Some(layer) => layers.partition_point(|&other| other < layer) / per_stage,
            None if parts(name).iter().any(|part| INPUT_EMBEDDINGS.contains(part)) => 0,
            None => self.stages - 1,
        };
        names.iter().map(stage).collect()
    }

    /// A tensor's sharding over its stage's ranks. Scalars are replicated.
    pub fn sharding(&self, name: &str, shape: &[usize], route: &Route) -> Result<Sharding> {
        let stack = route.is_stack() && shape.len() > 2;
        let along = |dimension: usize| (dimension < shape.len()).then_some(dimension);
        // The size of each mesh axis, and the dimension that it splits.
        let mut axes: Vec<(usize, Option<usize>)> = Vec::new();
        axes.extend(self.replicas.map(|replicas| (replicas, None)));
        match (self.shards, self.experts) {
            (Some(shards), Some(experts)) if stack => {
                axes.push((shards / experts, Some(usize::from(shards > shape[0]))));
                axes.push((experts, Some(0)));
            }
            (shards, _) => axes.extend(shards.map(|shards| (shards, along(0)))),
        }
        if let Some(tensor) = self.tensor {
            let row_parallel = parts(name).iter().any(|part| ROW_PARALLEL.contains(part));
            let outputs = if stack { shape.len() - 2 } else { 0 };
            axes.push((tensor, (shape.len() > 1).then_some(outputs + usize::from(row_parallel))));
        }

        // Where axes split one dimension, the one on the right goes first.
        let placement = |axis: usize| match axes[axis].1 {
            _ if self.flat => Placement::Flat,
            None => Placement::Replicate,
            Some(dimension) => {
                let earlier = axes[axis + 1..].iter().filter(|other| other.1 == Some(dimension));
                match earlier.map(|&(size, _)| size).product() {
                    1 => Placement::Shard(dimension),
                    split_factor => Placement::StridedShard { dimension, split_factor },
                }
            }
        };
        let mesh: Vec<usize> = axes.iter().map(|&(size, _)| size).collect();
        Sharding::new(&mesh, &(0..axes.len()).map(placement).collect::<Vec<_>>())
    }
}

impl FromStr for Layout {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let refuse = |reason: &str| Error::Layout(format!("'{name}' {reason}"));
        let size = |text: &str| {
            let size = text.parse().ok().filter(|size| (1..=MAX_RANKS).contains(size));
            size.ok_or_else(|| {
                refuse(&format!("needs a number from 1 to {MAX_RANKS}, not '{text}'"))
            })
        };
        let spelled_out = name.replace("hsdp_ep2", "hsdp2x4_ep2");
        let mut words = spelled_out.split('_').peekable();
        let mut take = |prefix: &str| {
            words.next_if(|word| word.starts_with(prefix)).map(|word| &word[prefix.len()..])
        };

        let stages = take("pp").map_or(Ok(1), size)?;
        let (replicas, shards, flat) = if let Some(ranks) = take("dp") {
            (Some(size(ranks)?), None, false)
        } else if let Some(ranks) = take("fsdp") {
            (None, Some(size(ranks)?), false)
        } else if let Some(mesh) = take("hsdp") {
            let (replicas, shards) = mesh.split_once('x').ok_or_else(|| refuse("needs hsdpRxS"))?;
            (Some(size(replicas)?), Some(size(shards)?), false)
        } else if let Some(ranks) = take("zero") {
            (None, Some(size(ranks)?), true)
        } else if take("single").is_some_and(|rest| !rest.is_empty()) {
            return Err(refuse(&format!("is not one of {FORMS}")));
        } else {
            (Some(1), None, false)
        };
        let (experts, tensor) =
            (take("ep").map(size).transpose()?, take("tp").map(size).transpose()?);
        if words.next().is_some() {
            return Err(refuse(&format!("is not one of {FORMS}")));
        }

        let layout = Self { name: name.into(), stages, replicas, shards, flat, experts, tensor };
        if flat && (experts.is_some() || tensor.is_some()) {
            return Err(refuse("cannot split experts or tensors: zero flattens them"));
        }
        let divides = |experts| shards.is_some_and(|shards: usize| shards.is_multiple_of(experts));
        if !experts.is_none_or(divides) {
            return Err(refuse("needs fsdp or hsdp with a number of shards that ep divides"));
        }
        if layout.world_size() > MAX_RANKS {
            return Err(refuse(&format!("has more than {MAX_RANKS} ranks")));
        }
        Ok(layout)
    }
}
