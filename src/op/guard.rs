//! Finds the first tensor whose gradient has a NaN or a value above its limit.

use super::*;

#[derive(Clone, Debug)]
pub(crate) struct Guard(pub Span);

impl Item for Guard {
    const KERNEL: &'static str = "guard";
    type Arguments = SpanItem;

    fn len(&self) -> usize {
        self.0.elements.len()
    }

    fn arguments(&self, extent: BlockRange) -> SpanItem {
        SpanItem { extent, span: SpanRef::new(&self.0, &[]) }
    }

    fn second_parameter(at: &Addresses) -> Option<u64> {
        Some(at.verdict)
    }

    fn accesses(&self, all: &mut Accesses) {
        all.span(READ, &self.0, Role::Gradient);
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        let limit = host.scalars(self.0.tensor).guard_limit;
        let good = host.load_span(&self.0, Role::Gradient)?.iter().all(|g| g.abs() <= limit);
        if good { Ok(()) } else { host.refuse(self.0.tensor) }
    }
}
