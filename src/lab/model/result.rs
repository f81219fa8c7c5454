//! The weights and state after a run, and the comparison of two runs.

use std::collections::{BTreeMap, BTreeSet, btree_map};
use std::sync::Arc;

use ndarray::ArrayView1;
use orthostep_oracle::{Difference, compare};
use serde::{Deserialize, Serialize};

use super::array::Array;
use super::description::{Entry, Model};
use super::problem::Problem;
use crate::inspect::{digest, extent_of, state_layout};
use crate::transport::Registration;
use crate::{Block, Error, Layout, Ledger, Result, Route, Sharding};

const MASTER: &str = "master";
const WEIGHT: &str = "weight";

/// One rank's blocks after a run, or the whole tensors.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunResult {
    /// By name.
    pub tensors: BTreeMap<String, TensorState>,
    /// For each step, the tensor that made the guard skip it.
    pub skipped: Vec<Option<String>>,
    /// For each step, the norm of its gradients, if they were clipped.
    pub grad_norms: Vec<Option<f64>>,
    pub product_kernels: Vec<String>,
    /// The rank's memory, just after its optimizer was built.
    pub ledger: Ledger,
    /// How the exchange buffers were registered with NCCL.
    pub registration: Option<Registration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorState {
    pub weight: Array,
    /// The optimizer's buffers, under their names in a checkpoint.
    pub buffers: BTreeMap<String, Array>,
    pub steps: u64,
}

/// A buffer of each of two states, either of which may lack it.
type Pair<'a> = [Option<&'a Array>; 2];

impl TensorState {
    /// The f32 copy of a bf16 weight.
    pub fn master(&self) -> Option<&Array> {
        self.buffers.get(MASTER)
    }

    /// The buffers that the update rule keeps: all but the master copy.
    fn rule_buffers(&self) -> impl Iterator<Item = (&str, &Array)> {
        let all = self.buffers.iter().map(|(name, array)| (name.as_str(), array));
        all.filter(|&(name, _)| name != MASTER)
    }

    /// The first array that differs, with both versions of it. The rule's buffers come first,
    /// because a fault in one of them explains a fault in the weight.
    fn first_difference<'a>(&'a self, other: &'a Self) -> Option<(&'a str, Pair<'a>)> {
        let names = self.rule_buffers().chain(other.rule_buffers()).map(|(name, _)| name);
        let pair = |name| (name, [self.buffers.get(name), other.buffers.get(name)]);
        let weights = (WEIGHT, [Some(&self.weight), Some(&other.weight)]);
        names.chain([MASTER]).map(pair).chain([weights]).find(|(_, [a, b])| a != b)
    }

    fn map(&self, change: impl Fn(&str, &Array) -> Result<Array>) -> Result<Self> {
        let buffers = self.buffers.iter().map(|(name, it)| Ok((name.clone(), change(name, it)?)));
        let (weight, steps) = (change(WEIGHT, &self.weight)?, self.steps);
        Ok(Self { weight, buffers: buffers.collect::<Result<_>>()?, steps })
    }

    /// Digests are published, so this layout is fixed: the rule's buffers in order of name, padded
    /// with empty ones to at least two, then the master copy or an empty one, and then the weight.
    fn digest(&self, name: &str) -> String {
        let mut arrays: Vec<_> = self.rule_buffers().map(|(_, array)| Some(array)).collect();
        arrays.resize(arrays.len().max(2), None);
        arrays.extend([self.master(), Some(&self.weight)]);
        let steps = self.steps.to_le_bytes();
        let mut fields = vec![name.as_bytes(), &steps];
        fields.extend(arrays.iter().map(|array| array.map_or(&[][..], |array| &array.bytes)));
        digest(&fields)
    }
}

/// The first place where a rank differs from the whole tensors that it should match.
#[derive(Clone, Debug, PartialEq, Serialize, derive_more::Display)]
#[display("{buffer} of {tensor} on rank {rank}: {detail}")]
pub struct Mismatch {
    pub rank: usize,
    pub tensor: String,
    /// A buffer's name, `weight`, `steps` or `grad_norm`.
    #[serde(rename = "part")]
    pub buffer: String,
    /// In the whole tensor.
    pub coordinate: Vec<usize>,
    pub detail: String,
}

/// One rank's share of one tensor.
struct Held<'a> {
    entry: &'a Entry,
    rank: usize,
    sharding: Arc<Sharding>,
}

impl Held<'_> {
    /// The whole shape of the weight or of a buffer, and the rank's block of that.
    fn part(&self, name: &str) -> Result<(Vec<usize>, Block)> {
        let Entry { shape, route, .. } = self.entry;
        let (shape, sharding) = state_layout(extent_of(name), shape, route, &self.sharding);
        let block = sharding.block(&shape, self.rank % sharding.world_size())?;
        Ok((shape, block))
    }
}

/// Tensor by tensor.
fn all_held<'a>(model: &'a Model, layout: &Layout) -> Result<Vec<Held<'a>>> {
    let mut all = Vec::new();
    for (entry, placed) in model.tensors.iter().zip(model.place(layout)?) {
        let (first, sharding) = (placed.stage * layout.stage_size(), Arc::new(placed.sharding));
        let ranks = first..first + layout.stage_size();
        all.extend(ranks.map(|rank| Held { entry, rank, sharding: sharding.clone() }));
    }
    Ok(all)
}

impl RunResult {
    pub fn get(&self, name: &str) -> Result<&TensorState> {
        self.tensors.get(name).ok_or_else(|| Error::tensor(name, "a rank did not report it"))
    }

    /// The first tensor with a matrix that Hyperball holds at a norm of zero.
    pub fn still_zero_under_hyperball<'a>(&self, problem: &'a Problem) -> Option<&'a str> {
        let is_held =
            |it: &&Entry| it.route != Route::AdamW && problem.options()[it.group].hyperball;
        let has_zeros = |Entry { name, shape, route, .. }: &Entry| {
            let values = self.tensors.get(name)?.weight.values();
            let mut matrices = route.matrices(name, shape).ok()?.into_iter();
            matrices.find(|it| values[it.elements()].iter().all(|&value| value == 0.0))
        };
        let mut held = problem.model.tensors.iter().filter(is_held);
        held.find(|it| has_zeros(it).is_some()).map(|it| it.name.as_str())
    }

    /// Puts the ranks' blocks together.
    pub fn assemble(ranks: &[Self], model: &Model, layout: &Layout) -> Result<Self> {
        let kernels: BTreeSet<_> = ranks.iter().flat_map(|rank| &rank.product_kernels).collect();
        let mut whole = Self {
            skipped: ranks[0].skipped.clone(),
            grad_norms: ranks[0].grad_norms.clone(),
            product_kernels: kernels.into_iter().cloned().collect(),
            registration: ranks.iter().filter_map(|rank| rank.registration).max(),
            ..Self::default()
        };
        for held in all_held(model, layout)? {
            let shard = ranks[held.rank].get(&held.entry.name)?;
            let zeros = |name: &str, it: &Array| Ok(Array::zeros(it.dtype, &held.part(name)?.0));
            let state = match whole.tensors.entry(held.entry.name.clone()) {
                btree_map::Entry::Occupied(state) => state.into_mut(),
                btree_map::Entry::Vacant(state) => state.insert(shard.map(zeros)?),
            };
            state.weight.set_block(&held.part(WEIGHT)?.1, &shard.weight);
            for (name, array) in &mut state.buffers {
                let (_, block) = held.part(name)?;
                shard.buffers.get(name).inspect(|shard| array.set_block(&block, shard));
            }
        }
        Ok(whole)
    }

    /// Compares every rank's weights and state, bit for bit, with these whole tensors.
    pub fn first_mismatch(
        &self,
        ranks: &[Self],
        model: &Model,
        layout: &Layout,
    ) -> Result<Option<Mismatch>> {
        let skips = |run: &Self| run.skipped.iter().map(Option::is_some).collect::<Vec<_>>();
        let norms =
            |run: &Self| Vec::from_iter(run.grad_norms.iter().map(|it| it.map(f64::to_bits)));
        for held in all_held(model, layout)? {
            let (tensor, rank, run) = (held.entry.name.clone(), held.rank, &ranks[held.rank]);
            let expected = self.get(&tensor)?.map(|name, it| Ok(it.block(&held.part(name)?.1)))?;
            let found = run.get(&tensor)?;
            let (buffer, (coordinate, detail)) = match expected.first_difference(found) {
                _ if (expected.steps, skips(self)) != (found.steps, skips(run)) => {
                    let expected = format!("{} with skips {:?}", expected.steps, self.skipped);
                    let found = format!("{} with skips {:?}", found.steps, run.skipped);
                    ("steps", (Vec::new(), format!("expected {expected}, found {found}")))
                }
                _ if norms(self) != norms(run) => {
                    let detail =
                        format!("expected {:?}, found {:?}", self.grad_norms, run.grad_norms);
                    ("grad_norm", (Vec::new(), detail))
                }
                Some((buffer, arrays)) => {
                    let (shape, block) = held.part(buffer)?;
                    (buffer, locate(arrays, &block, &shape))
                }
                None => continue,
            };
            return Ok(Some(Mismatch { rank, tensor, buffer: buffer.into(), coordinate, detail }));
        }
        Ok(None)
    }

    /// Fails if a weight that started finite, and has taken a step, is no longer so.
    pub fn check_finite(&self, problem: &Problem) -> Result<()> {
        for entry in &problem.model.tensors {
            let stepped = self.tensors.get(&entry.name).filter(|state| state.steps > 0);
            if stepped.is_some_and(|state| !state.weight.is_finite())
                && problem.weight(entry)?.is_finite()
            {
                let reason =
                    "its weight diverged; use other coefficients, more restarts or a lower rate";
                return Err(Error::tensor(&entry.name, reason));
            }
        }
        Ok(())
    }

    /// A digest of the weight and state of every tensor that has taken a step.
    pub fn digest(&self) -> String {
        let stepped = self.tensors.iter().filter(|(_, state)| state.steps > 0);
        let digests: String = stepped.map(|(name, state)| state.digest(name)).collect();
        digest(&[digests.as_bytes()])[..32].into()
    }
}

/// The first differing element's coordinate in the whole tensor, and a description.
fn locate(arrays: [Option<&Array>; 2], block: &Block, shape: &[usize]) -> (Vec<usize>, String) {
    let [expected, found] = arrays.map(|array| array.map_or(Vec::new(), Array::values));
    match compare(ArrayView1::from(&expected), ArrayView1::from(&found)) {
        Some(Difference::Values { count, first, expected, found }) if first[0] < block.len() => {
            let index = block.whole_index(shape, first[0]);
            let along =
                |axis: usize| index / shape[axis + 1..].iter().product::<usize>() % shape[axis];
            let first: Vec<usize> = (0..shape.len()).map(along).collect();
            (first.clone(), Difference::Values { count, first, expected, found }.to_string())
        }
        Some(Difference::Values { .. }) => (Vec::new(), "its padding was written".into()),
        _ => {
            let [expected, found] =
                arrays.map(|array| array.map(|array| (array.dtype, &array.shape)));
            (Vec::new(), format!("expected {expected:?}, found {found:?}"))
        }
    }
}
