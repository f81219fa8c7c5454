//! Takes into a master copy each weight that is no longer that copy rounded. A step does the same as
//! it reads the master copy, if `Settings::follow_weights` is on.

use super::*;

#[derive(Clone, Debug)]
pub(crate) struct FollowWeights(pub Span);

impl Item for FollowWeights {
    const KERNEL: &'static str = "masters";
    type Arguments = SpanItem;

    fn len(&self) -> usize {
        self.0.elements.len()
    }

    fn arguments(&self, extent: BlockRange) -> SpanItem {
        SpanItem { extent, span: SpanRef::new(&self.0, &[]) }
    }

    fn accesses(&self, all: &mut Accesses) {
        all.weights(&self.0);
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        host.change_weights(&self.0, |_, w| w)
    }
}
