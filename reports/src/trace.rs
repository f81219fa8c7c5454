//! Timelines in Chrome's trace format, which Perfetto opens.

use serde_json::json;

use crate::{
    Error, Records, Result,
    records::{distinct, select},
    schema::Stream,
};

/// Every `timeline` record as Chrome trace JSON: a process for each rank, a thread for each stream.
///
/// # Errors
///
/// If there is no `timeline` record.
pub fn chrome_trace(records: &Records) -> Result<String> {
    let timelines = select!(records, Timeline);
    if timelines.is_empty() {
        return Err(Error::NothingToDraw { wanted: vec!["timeline"] });
    }
    let mut events = Vec::new();
    for (timeline, process) in timelines.iter().zip(1_usize..) {
        let simulated = if timeline.simulated { ", simulated" } else { "" };
        let inexact = if timeline.record.inexact { ", inexact" } else { "" };
        let name = format!("rank {} ({}{simulated}{inexact})", timeline.rank, timeline.setting());
        events.push(json!({"ph": "M", "name": "process_name", "pid": process,
            "args": {"name": name}}));
        // Viewers take thread numbers to be unique across processes, as a kernel's are.
        let thread = |stream: Stream| process * Stream::ALL.len() + stream as usize;
        for stream in distinct(timeline.spans.iter().map(|span| span.stream)) {
            events.push(json!({"ph": "M", "name": "thread_name", "pid": process,
                "tid": thread(stream), "args": {"name": stream.name()}}));
        }
        let mut spans: Vec<_> = timeline.spans.iter().collect();
        spans.sort_by(|a, b| a.start_ms.0.total_cmp(&b.start_ms.0));
        for span in spans {
            // Round the ends and not the length, so that spans which touch never come to overlap.
            let [start_ns, end_ns] = [span.start_ms, span.end_ms].map(|ms| (ms.0 * 1e6).round());
            let arguments = span.detail.as_ref().map_or(json!({}), |text| json!({"detail": text}));
            events.push(json!({"ph": "X", "name": span.name, "cat": span.stream.name(),
                "pid": process, "tid": thread(span.stream), "ts": start_ns / 1e3,
                "dur": (end_ns - start_ns) / 1e3, "args": arguments}));
        }
    }
    let environments = distinct(timelines.iter().map(|each| each.record.environment.describe()));
    let trace = json!({"traceEvents": events, "displayTimeUnit": "ms",
        "otherData": {"environment": environments.join("; ")}});
    Ok(format!("{trace}\n"))
}
