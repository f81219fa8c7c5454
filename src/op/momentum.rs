//! m = mu·m + gain·g, and the direction d in bf16. If asked, also the block sums of d².

use super::*;

#[derive(Clone, Debug)]
pub(crate) struct Momentum {
    pub span: Span,
    /// The buffer that holds m.
    pub state: Role,
    /// Where d goes, unless another replica supplies it.
    pub direction: Option<Place>,
    /// The byte of the scratch where the block sums go, if the span starts a block of its matrix and
    /// the matrix is not put together from shards.
    pub sums: Option<usize>,
}

cuda_struct! {
    pub(crate) struct MomentumScalars {
        mu: f32,
        gain: f32,
        nesterov: u32,
    }
}

cuda_struct! {
    pub(crate) struct MomentumItem {
        extent: BlockRange,
        span: SpanRef,
        direction: PlaceRef,
        sums: u64,
    }
}

impl Item for Momentum {
    const KERNEL: &'static str = "momentum";
    type Arguments = MomentumItem;

    fn len(&self) -> usize {
        self.span.elements.len()
    }

    fn arguments(&self, extent: BlockRange) -> MomentumItem {
        let direction = self.direction.map_or(PlaceRef::NOWHERE, PlaceRef::from);
        let sums = self.sums.map_or(NOWHERE, |sums| sums as u64);
        MomentumItem { extent, span: SpanRef::new(&self.span, &[self.state]), direction, sums }
    }

    fn second_parameter(at: &Addresses) -> Option<u64> {
        Some(at.options)
    }

    fn accesses(&self, all: &mut Accesses) {
        all.span(READ, &self.span, Role::Gradient);
        all.span(WRITE, &self.span, self.state);
        self.direction.into_iter().for_each(|direction| all.place(WRITE, direction, self.len()));
        let bytes = self.len().div_ceil(BLOCK) * SUM_BYTES;
        self.sums.into_iter().for_each(|sums| all.bytes(WRITE, Arena::Scratch, sums, bytes));
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        let MomentumScalars { mu, gain, nesterov } = host.scalars(self.span.tensor).rule_as();
        let mut m = host.load_span(&self.span, self.state)?;
        let mut d = host.load_gradient(&self.span)?;
        for (m, d) in m.iter_mut().zip(&mut d) {
            let taken = gain * *d;
            *m = mu.mul_add(*m, taken);
            *d = if nesterov != 0 { mu.mul_add(*m, taken) } else { *m };
        }
        host.round_if_stochastic(&self.span, self.state, Stream::Momentum, &mut m);
        host.store(self.span.place(self.state), &m)?;
        self.direction.map_or(Ok(()), |direction| host.store(direction, &d))?;
        self.sums.map_or(Ok(()), |sums| write_block_sums(host, sums, &d))
    }

    fn state(&self) -> Option<StateUse<'_>> {
        let row_len = self.direction.and_then(Place::row_len);
        Some(StateUse { span: &self.span, roles: vec![self.state], row_len })
    }

    fn narrow(&self, span: Span) -> Self {
        let skipped = span.elements.start - self.span.elements.start;
        let direction = self.direction.map(|direction| direction.skip(skipped));
        let sums = self.sums.map(|sums| sums + skipped / BLOCK * SUM_BYTES);
        Self { span, direction, sums, ..*self }
    }
}
