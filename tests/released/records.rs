//! Records of format 1 are drawn.

use std::collections::BTreeSet;
use std::fs;

use orthostep_reports::{Records, chrome_trace};
use serde_json::Value;

use crate::support::{run, stored};

#[test]
fn a_record_of_each_job_is_drawn() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(stored("records.jsonl"), folder.path().join("records.jsonl")).unwrap();
    run(folder.path(), "report all records.jsonl --out .", &[]).unwrap();
    let pictures = [
        "host",
        "layout-llama-1b",
        "memory-llama-1b",
        "memory-tiny-moe",
        "offload",
        "orthogonalize",
        "parity",
        "pinning",
        "quality-power-law",
        "ranks-tiny-moe",
        "segments",
        "step",
        "training",
    ];
    let files = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().file_name());
    let files = BTreeSet::from_iter(files.map(|name| name.into_string().unwrap()));
    for picture in pictures {
        assert!(files.contains(&format!("{picture}.png")), "{picture} is not in {files:?}");
    }
    assert!(files.iter().any(|name| name.starts_with("timeline-")), "{files:?}");
}

#[test]
fn a_timeline_becomes_a_trace_with_its_times() {
    let records = Records::read(&[stored("records.jsonl")]).unwrap();
    let trace: Value = serde_json::from_str(&chrome_trace(&records).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let guard = events.iter().find(|event| event["name"] == "guard").unwrap();
    assert_eq!([&guard["ts"], &guard["dur"]], [149.4, 2.3]);
}
