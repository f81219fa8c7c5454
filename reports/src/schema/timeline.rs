//! The `timeline` record, and how long its streams were busy.

use serde::Deserialize;

use super::{
    Amount, Count, Offload,
    parse::{ensure, string_enum},
};

string_enum!(Stream {
    Compute = "compute", Exchange = "exchange", Fetch = "fetch", WriteBack = "write-back"
});

impl Stream {
    pub const ALL: [Self; 4] = [Self::Compute, Self::Exchange, Self::Fetch, Self::WriteBack];
}

#[derive(Debug, Deserialize)]
#[serde(expecting = "an object for each span")]
pub struct Span {
    pub stream: Stream,
    pub name: String,
    pub detail: Option<String>,
    pub start_ms: Amount,
    pub end_ms: Amount,
}

impl Span {
    pub fn interval_ms(&self) -> [f64; 2] {
        [self.start_ms.0, self.end_ms.0]
    }
}

#[derive(Debug, Deserialize)]
pub struct Timeline {
    pub workload: String,
    pub layout: String,
    pub offload: Offload,
    pub rank: u32,
    pub ranks: Count,
    pub simulated: bool,
    pub spans: Vec<Span>,
}

impl Timeline {
    pub(super) fn check(&self) -> Result<(), String> {
        let (rank, ranks) = (self.rank as usize, self.ranks.0);
        ensure(rank < ranks, format!("rank: expected less than {ranks}, found {rank}"))?;
        check_spans(&self.spans)
    }

    pub fn setting(&self) -> String {
        format!("{}, {}, {}", self.workload, self.layout, self.offload.label())
    }

    /// The first start and the last end.
    pub fn extent_ms(&self) -> Option<[f64; 2]> {
        self.spans.iter().map(Span::interval_ms).reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])])
    }

    pub fn step_ms(&self) -> f64 {
        self.extent_ms().map_or(0.0, |[start, end]| end - start)
    }

    /// When `stream` had work. Spans that overlap count once.
    pub fn busy(&self, stream: Stream) -> Vec<[f64; 2]> {
        covered(self.spans.iter().filter(|span| span.stream == stream).map(Span::interval_ms), 1)
    }

    /// When two or more streams had work.
    pub fn overlap(&self) -> Vec<[f64; 2]> {
        covered(Stream::ALL.into_iter().flat_map(|stream| self.busy(stream)), 2)
    }
}

pub(super) fn check_spans(spans: &[Span]) -> Result<(), String> {
    match spans.iter().position(|span| span.end_ms.0 < span.start_ms.0) {
        Some(place) => Err(format!("spans[{place}]: end_ms is before start_ms")),
        None => Ok(()),
    }
}

pub fn total_ms(intervals: &[[f64; 2]]) -> f64 {
    intervals.iter().fold(0.0, |total, [start, end]| total + (end - start))
}

/// The stretches that lie in at least `depth` of the intervals.
fn covered(intervals: impl Iterator<Item = [f64; 2]>, depth: i64) -> Vec<[f64; 2]> {
    let mut edges: Vec<_> = intervals.flat_map(|[start, end]| [(start, 1), (end, -1)]).collect();
    edges.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut open = 0;
    let mut stretches = Vec::new();
    for &[(from, change), (to, _)] in edges.array_windows() {
        open += change;
        if open >= depth && to > from {
            stretches.push([from, to]);
        }
    }
    stretches
}
