//! Puts the global norm together from the ranks' sums of squares.

use std::collections::BTreeSet;

use super::parameters::ParameterTable;
use crate::backend::Run;
use crate::op::SquareSum;
use crate::transport::ProcessGroup;
use crate::util::digest;
use crate::{Error, Result};

/// One optimizer's sum over all its ranks, with a digest of its tensors' names.
type Share = (String, SquareSum);

/// The shares of the optimizers that step together.
///
/// Several ranks may bring the same one, because they have one optimizer between them, or because each
/// has a replica of its own, as under DDP. A set counts that once.
#[derive(Default)]
pub(super) struct GlobalNorm(BTreeSet<Share>);

impl GlobalNorm {
    /// Waits for one optimizer's ranks.
    pub fn add(&mut self, run: &Run, table: &ParameterTable, world: &ProcessGroup) -> Result<()> {
        let ranks = world.share_words(run.square_sum()?)?.into_iter().map(SquareSum::unpack);
        let sum = ranks.fold(SquareSum::default(), |sum, own| sum.add(&own));
        let names = Vec::from_iter(table.specs.iter().map(|spec| spec.name.as_bytes()));
        self.0.insert((digest(&names), sum));
        Ok(())
    }

    /// Takes in the shares that the other ranks of a group have.
    pub fn share(&mut self, group: &ProcessGroup) -> Result<()> {
        let garbled = |error| Error::Transport(format!("a rank's norm is garbled: {error}"));
        for text in group.share(&serde_json::to_string(&self.0).map_err(garbled)?)? {
            self.0.extend(serde_json::from_str::<Vec<Share>>(&text).map_err(garbled)?);
        }
        Ok(())
    }

    pub fn value(&self) -> f64 {
        self.0.iter().fold(SquareSum::default(), |sum, (_, own)| sum.add(own)).root()
    }
}
