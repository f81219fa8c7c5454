//! What a run leaves behind, and how two runs differ.

use std::collections::BTreeMap;
use std::fmt;

use ndarray::ArrayView1;
use orthostep_oracle::{Difference, compare};
use serde::{Deserialize, Serialize};

use super::{Array, Model, Problem};
use crate::transport::Registration;
use crate::{Block, Error, Layout, Ledger, Result, digest};

/// One rank's blocks after a run, or the whole tensors.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ending {
    /// By name.
    pub tensors: BTreeMap<String, TensorState>,
    /// For each step, the tensor that made the guard skip it.
    pub skipped: Vec<Option<String>>,
    pub product_kernels: Vec<String>,
    /// A rank's, as it was built.
    pub ledger: Ledger,
    /// Of the exchange buffers.
    pub registration: Option<Registration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorState {
    pub weight: Array,
    pub master: Option<Array>,
    pub momentum: Array,
    pub variance: Option<Array>,
    pub steps: u64,
}

impl TensorState {
    /// State comes first: it is computed first, so a fault there explains one in the weight.
    fn arrays(&self) -> [(&'static str, Option<&Array>); 4] {
        [
            ("momentum", Some(&self.momentum)),
            ("variance", self.variance.as_ref()),
            ("master", self.master.as_ref()),
            ("weight", Some(&self.weight)),
        ]
    }

    fn arrays_mut(&mut self) -> [Option<&mut Array>; 4] {
        [
            Some(&mut self.momentum),
            self.variance.as_mut(),
            self.master.as_mut(),
            Some(&mut self.weight),
        ]
    }

    fn map(&self, change: impl Fn(&Array) -> Array) -> Self {
        let [master, variance] =
            [&self.master, &self.variance].map(|array| array.as_ref().map(&change));
        Self {
            weight: change(&self.weight),
            master,
            momentum: change(&self.momentum),
            variance,
            steps: self.steps,
        }
    }
}

/// The first place where a rank differs from the whole tensors that it should match.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Mismatch {
    pub rank: usize,
    pub tensor: String,
    /// `weight`, `momentum` and so on.
    pub part: &'static str,
    /// In the whole tensor.
    pub coordinate: Vec<usize>,
    pub detail: String,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} of {} on rank {}: {}", self.part, self.tensor, self.rank, self.detail)
    }
}

/// Every rank's block of every tensor, as (name, rank, block), tensor by tensor.
fn blocks<'a>(model: &'a Model, layout: &Layout) -> Result<Vec<(&'a super::Entry, usize, Block)>> {
    let mut all = Vec::new();
    for (entry, placed) in model.tensors.iter().zip(model.place(layout)?) {
        for rank in 0..layout.stage_size() {
            all.push((
                entry,
                placed.stage * layout.stage_size() + rank,
                placed.sharding.block(&entry.shape, rank)?,
            ));
        }
    }
    Ok(all)
}

impl Ending {
    pub(super) fn get(&self, name: &str) -> Result<&TensorState> {
        self.tensors.get(name).ok_or_else(|| Error::tensor(name, "a rank did not report it"))
    }

    /// Puts the ranks' blocks together.
    pub fn assemble(ranks: &[Self], model: &Model, layout: &Layout) -> Result<Self> {
        let mut whole = Self {
            skipped: ranks[0].skipped.clone(),
            product_kernels: Self::product_kernels(ranks),
            registration: ranks.iter().filter_map(|rank| rank.registration).max(),
            ..Self::default()
        };
        for (entry, rank, block) in blocks(model, layout)? {
            let part = ranks[rank].get(&entry.name)?;
            let zeros = || part.map(|array| Array::zeros(array.dtype, &entry.shape));
            let arrays = whole.tensors.entry(entry.name.clone()).or_insert_with(zeros).arrays_mut();
            for (array, (_, part)) in arrays.into_iter().zip(part.arrays()) {
                array.zip(part).into_iter().for_each(|(array, part)| array.set_block(&block, part));
            }
        }
        Ok(whole)
    }

    /// Those that any rank ran.
    pub fn product_kernels(ranks: &[Self]) -> Vec<String> {
        let all = ranks.iter().flat_map(|rank| rank.product_kernels.iter().cloned());
        all.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// Compares every rank's weights and state, bit for bit, with these whole tensors.
    pub fn first_mismatch(
        &self,
        ranks: &[Self],
        model: &Model,
        layout: &Layout,
    ) -> Result<Option<Mismatch>> {
        let skips = |ending: &Self| ending.skipped.iter().map(Option::is_some).collect::<Vec<_>>();
        for (entry, rank, block) in blocks(model, layout)? {
            let (expected, found) = (
                self.get(&entry.name)?.map(|array| array.block(&block)),
                ranks[rank].get(&entry.name)?,
            );
            let mismatch = |part, (coordinate, detail)| Mismatch {
                rank,
                tensor: entry.name.clone(),
                part,
                coordinate,
                detail,
            };
            if (expected.steps, skips(self)) != (found.steps, skips(&ranks[rank])) {
                let describe = |state: &TensorState, run: &Self| {
                    format!("{} with skips {:?}", state.steps, run.skipped)
                };
                let detail = format!(
                    "expected {}, found {}",
                    describe(&expected, self),
                    describe(found, &ranks[rank])
                );
                return Ok(Some(mismatch("steps", (Vec::new(), detail))));
            }
            let mut pairs = expected.arrays().into_iter().zip(found.arrays());
            if let Some(((part, expected), (_, found))) =
                pairs.find(|(expected, found)| expected != found)
            {
                return Ok(Some(mismatch(part, locate(expected, found, &block, &entry.shape))));
            }
        }
        Ok(None)
    }

    /// Fails if a weight that started finite, and has taken a step, is no longer so.
    pub fn check_finite(&self, problem: &Problem) -> Result<()> {
        let finite = |array: &Array| array.values().iter().all(|value| value.is_finite());
        for entry in &problem.model.tensors {
            let stepped = self.tensors.get(&entry.name).filter(|state| state.steps > 0);
            if stepped.is_some_and(|state| !finite(&state.weight))
                && finite(&problem.weight(entry)?)
            {
                let reason =
                    "its weight diverged; use other coefficients, more restarts or a lower rate";
                return Err(Error::tensor(&entry.name, reason));
            }
        }
        Ok(())
    }

    /// Of the weight and state of every tensor that has taken a step.
    pub fn digest(&self) -> String {
        let of_tensor = |(name, state): (&String, &TensorState)| {
            let steps = state.steps.to_le_bytes();
            let arrays =
                state.arrays().map(|(_, array)| array.map_or(&[][..], |array| &array.bytes));
            digest(&[&[name.as_bytes(), &steps][..], &arrays].concat())
        };
        let stepped = self.tensors.iter().filter(|(_, state)| state.steps > 0);
        digest(&[stepped.map(of_tensor).collect::<String>().as_bytes()])[..32].into()
    }
}

/// The first differing element's coordinate in the whole tensor, and a description.
fn locate(
    expected: Option<&Array>,
    found: Option<&Array>,
    block: &Block,
    shape: &[usize],
) -> (Vec<usize>, String) {
    let [expected_values, found_values] =
        [expected, found].map(|array| array.map_or(Vec::new(), Array::values));
    match compare(ArrayView1::from(&expected_values), ArrayView1::from(&found_values)) {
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
                [expected, found].map(|array| array.map(|array| (array.dtype, &array.shape)));
            (Vec::new(), format!("expected {expected:?}, found {found:?}"))
        }
    }
}
