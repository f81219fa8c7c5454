//! W = keep·W − rate·U, with the factors of the piece that each element belongs to.

use super::*;

/// Pairs of factors for a stored matrix, whose element i takes pair number i % period / unit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FactorTable {
    /// In the workspace, as f32.
    pub place: Place,
    /// The matrix's first element, in the whole tensor.
    pub matrix_start: usize,
    pub period: usize,
    pub unit: usize,
}

impl FactorTable {
    /// In values of f32.
    pub fn len(&self) -> usize {
        2 * (self.period / self.unit)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct HyperballUpdate {
    pub span: Span,
    /// Where the span's elements of U are.
    pub source: Place,
    pub factors: FactorTable,
}

cuda_struct! {
    pub(crate) struct HyperballUpdateItem {
        extent: BlockRange,
        span: SpanRef,
        source: PlaceRef,
        factors: PlaceRef,
        matrix_start: u64,
        period: u32,
        unit: u32,
    }
}

impl Item for HyperballUpdate {
    const KERNEL: &'static str = "hyperball_update";
    type Arguments = HyperballUpdateItem;

    fn len(&self) -> usize {
        self.span.elements.len()
    }

    fn arguments(&self, extent: BlockRange) -> HyperballUpdateItem {
        let FactorTable { place, matrix_start, period, unit } = self.factors;
        HyperballUpdateItem {
            extent,
            span: SpanRef::new(&self.span, &[]),
            source: self.source.into(),
            factors: place.into(),
            matrix_start: matrix_start as u64,
            period: period as u32,
            unit: unit as u32,
        }
    }

    fn second_parameter(at: &Addresses) -> Option<u64> {
        Some(at.options)
    }

    fn accesses(&self, all: &mut Accesses) {
        all.place(READ, self.source, self.len());
        all.place(READ, self.factors.place, self.factors.len());
        all.weights(&self.span);
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        let FactorTable { place, matrix_start, period, unit } = self.factors;
        let (u, factors) =
            (host.load(self.source, self.len())?, host.load(place, self.factors.len())?);
        let positions = host.positions(&self.span);
        host.update_weights(&self.span, |i, w| {
            let [keep, rate] = factors.as_chunks().0[(positions[i] - matrix_start) % period / unit];
            (-rate).mul_add(u[i], w * keep)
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
