//! The `training-step` record: forward, backward and the optimizer's step, under one setting.

use serde::{Deserialize, Deserializer};

use super::{Amount, Bytes, Span, Spread, parse::ensure, timeline::check_spans};

#[derive(Debug, Deserialize)]
pub struct TrainingStep {
    pub workload: String,
    pub setting: String,
    pub ms: Amount,
    pub spread_ms: Spread,
    pub peak_bytes: Bytes,
    pub reserved_bytes: Bytes,
    /// Times in one step, each with the most that was allocated since the one before.
    #[serde(default, deserialize_with = "or_empty")]
    pub memory: Vec<(Amount, Bytes)>,
    #[serde(default, deserialize_with = "or_empty")]
    pub spans: Vec<Span>,
}

impl TrainingStep {
    pub(super) fn check(&self) -> Result<(), String> {
        ensure(self.memory.is_sorted_by_key(|it| it.0.0), "memory: the times must rise")?;
        check_spans(&self.spans)
    }

    /// Of the step that was traced.
    pub fn end_ms(&self) -> f64 {
        let ends = self.spans.iter().map(|span| span.end_ms.0);
        ends.chain(self.memory.iter().map(|it| it.0.0)).fold(0.0, f64::max)
    }
}

fn or_empty<'a, D: Deserializer<'a>, T: Deserialize<'a>>(list: D) -> Result<Vec<T>, D::Error> {
    Option::deserialize(list).map(Option::unwrap_or_default)
}
