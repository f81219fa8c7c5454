//! Multiplies a head's rows by its clip factor.

use super::*;

#[derive(Clone, Debug)]
pub(crate) struct ClipRows {
    pub span: Span,
    /// An index into the run's clip factors.
    pub factor: usize,
}

cuda_struct! {
    pub(crate) struct QkClipItem {
        extent: BlockRange,
        span: SpanRef,
        factor: u64,
    }
}

impl Item for ClipRows {
    const KERNEL: &'static str = "qk_clip";
    type Arguments = QkClipItem;

    fn len(&self) -> usize {
        self.span.elements.len()
    }

    fn arguments(&self, extent: BlockRange) -> QkClipItem {
        QkClipItem { extent, span: SpanRef::new(&self.span, &[]), factor: self.factor as u64 }
    }

    fn accesses(&self, all: &mut Accesses) {
        all.weights(&self.span);
    }

    fn run(&self, host: &dyn Host) -> Result<()> {
        match host.clip_factor(self.factor) {
            1.0 => Ok(()),
            factor => host.change_weights(&self.span, |_, w| w * factor),
        }
    }

    fn state(&self) -> Option<StateUse<'_>> {
        Some(StateUse { span: &self.span, roles: vec![Role::Master], row_len: None })
    }

    fn narrow(&self, span: Span) -> Self {
        Self { span, ..*self }
    }
}
