//! AdamW by PyTorch's formula, with the moments m and v.

use super::*;

#[derive(Clone, Debug)]
pub(crate) struct AdamWStep {
    pub span: Span,
    /// The buffers that hold m and v.
    pub moments: [Role; 2],
}

cuda_struct! {
    pub(crate) struct AdamWScalars {
        beta1: f32,
        gain1: f32,
        /// Keeps the others where kernels exported by release 0.1 read them.
        unused: u32,
        beta2: f32,
        gain2: f32,
        /// The square root of v's bias correction. The rate is already divided by m's.
        correction: f32,
        eps: f32,
    }
}

impl Item for AdamWStep {
    const KERNEL: &'static str = "adamw";
    type Arguments = SpanItem;

    fn len(&self) -> usize {
        self.span.elements.len()
    }

    fn arguments(&self, extent: BlockRange) -> SpanItem {
        SpanItem { extent, span: SpanRef::new(&self.span, &self.moments) }
    }

    fn second_parameter(at: &Addresses) -> Option<u64> {
        Some(at.options)
    }

    fn accesses(&self, all: &mut Accesses) {
        all.span(READ, &self.span, Role::Gradient);
        self.moments.into_iter().for_each(|role| all.span(WRITE, &self.span, role));
        all.weights(&self.span);
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        let (span, scalars) = (&self.span, host.scalars(self.span.tensor));
        let AdamWScalars { gain1, beta2, gain2, correction, eps, .. } = scalars.rule_as();
        let (g, [m_place, v_place]) =
            (host.load_gradient(span)?, self.moments.map(|role| span.place(role)));
        let (mut m, mut v) = (host.load(m_place, g.len())?, host.load(v_place, g.len())?);
        let options = host.options(span.tensor);
        host.update_weights(span, |i, w| {
            m[i] = gain1.mul_add(g[i] - m[i], m[i]);
            v[i] = (gain2 * g[i]).mul_add(g[i], beta2 * v[i]);
            let u = m[i] / (v[i].sqrt() / correction + eps);
            (-scalars.lr as f32).mul_add(u, options.decayed(w, scalars.decay, m[i]))
        })?;
        host.store(m_place, &m).and_then(|()| host.store(v_place, &v))
    }

    fn state(&self) -> Option<StateUse<'_>> {
        let roles = [Role::Master].into_iter().chain(self.moments).collect();
        Some(StateUse { span: &self.span, roles, row_len: None })
    }

    fn narrow(&self, span: Span) -> Self {
        Self { span, ..*self }
    }
}
