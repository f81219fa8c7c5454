//! W = W·(1 - lr·wd) - lr·scale·U

use super::*;

#[derive(Clone, Debug)]
pub(crate) struct Update {
    pub span: Span,
    /// Where the span's elements of U are.
    pub source: Place,
    pub scale: f64,
}

cuda_struct! {
    pub(crate) struct UpdateItem {
        extent: BlockRange,
        span: SpanRef,
        source: PlaceRef,
        scale: f64,
    }
}

impl Item for Update {
    const KERNEL: &'static str = "update";
    type Arguments = UpdateItem;

    fn len(&self) -> usize {
        self.span.elements.len()
    }

    fn arguments(&self, extent: BlockRange) -> UpdateItem {
        let span = SpanRef::new(&self.span, &[]);
        UpdateItem { extent, span, source: self.source.into(), scale: self.scale }
    }

    fn second_parameter(at: &Addresses) -> Option<u64> {
        Some(at.options)
    }

    fn accesses(&self, all: &mut Accesses) {
        all.place(READ, self.source, self.len());
        all.weights(&self.span);
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        let (scalars, options) = (host.scalars(self.span.tensor), host.options(self.span.tensor));
        let (rate, u) = ((scalars.lr * self.scale) as f32, host.load(self.source, self.len())?);
        host.update_weights(&self.span, |i, w| {
            (-rate).mul_add(u[i], options.decayed(w, scalars.decay, u[i]))
        })
    }

    fn state(&self) -> Option<StateUse<'_>> {
        let row_len = self.source.row_len();
        Some(StateUse { span: &self.span, roles: vec![Role::Master], row_len })
    }

    fn narrow(&self, span: Span) -> Self {
        let source = self.source.skip(span.elements.start - self.span.elements.start);
        Self { span, source, ..*self }
    }
}
