//! Takes into a master copy each weight that is no longer that copy rounded. A step does the same as
//! it reads the master copy, if `Settings::follow_weights` is on.

use super::abi::cuda_struct;
use super::access::Accesses;
use super::elementwise::{Extent, SpanRef};
use super::operation::Item;
use super::{Host, Span};
use crate::Result;

#[derive(Clone, Debug)]
pub(crate) struct FollowWeights(pub Span);

cuda_struct! {
    pub(crate) struct MastersItem {
        extent: Extent,
        span: SpanRef,
    }
}

impl Item for FollowWeights {
    const KERNEL: &'static str = "masters";
    type Arguments = MastersItem;

    fn len(&self) -> usize {
        self.0.elements.len()
    }

    fn arguments(&self, extent: Extent) -> MastersItem {
        MastersItem { extent, span: SpanRef::new(&self.0, &[]) }
    }

    fn accesses(&self, all: &mut Accesses) {
        all.weights(&self.0);
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        host.change_weights(&self.0, |_, w| w)
    }
}
