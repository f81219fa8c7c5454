//! The commands that make records and draw them.

use std::fs;

use orthostep::Device;
use serde_json::Value;

use crate::command::Folder;
use crate::support::*;

on_each_backend!(a_timeline_has_every_stream_of_every_rank, quality_follows_the_polynomial);

#[track_caller]
fn assert_drawn(folder: &Folder, name: &str) {
    assert!(folder.read(name).starts_with(b"\x89PNG"), "{name}");
}

fn a_timeline_has_every_stream_of_every_rank(device: &Device) {
    let (folder, backend) = (Folder::new(), backend_name(device));
    let command = format!(
        "timeline --json --model tiny-moe --layout pp2_fsdp2 --offload state --backend {backend} --out t"
    );
    let records = folder.run(&command).records();
    assert_eq!(records.len(), 4);
    for (record, stream) in records
        .iter()
        .flat_map(|record| ["compute", "exchange", "fetch", "write-back"].map(|s| (record, s)))
    {
        let spans =
            record["spans"].as_array().unwrap().iter().filter(|span| span["stream"] == stream);
        let times: Vec<f64> = spans
            .flat_map(|span| ["start_ms", "end_ms"].map(|key| span[key].as_f64().unwrap()))
            .collect();
        assert!(times.is_sorted() && times[0] < times[times.len() - 1], "{stream}: {times:?}");
    }
    let trace: Value = serde_json::from_slice(&folder.read("t/trace.json")).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    assert_eq!(
        events.count(),
        records.iter().map(|record| record["spans"].as_array().unwrap().len()).sum::<usize>()
    );
    assert_drawn(&folder, "t/timeline-tiny-moe-pp2_fsdp2-state.png");
}

fn quality_follows_the_polynomial(device: &Device) {
    let (folder, backend) = (Folder::new(), backend_name(device));
    let command = format!(
        "quality --json --backend {backend} --spectrum flat --shape 40x16 --coefficients 2,-1.5,0.5 --out q"
    );
    let records = folder.run(&command).records();
    assert_eq!(records.len(), 3);
    for record in &records {
        let mut expected: f64 = 0.25;
        for values in record["singular_values"].as_array().unwrap() {
            let values = values.as_array().unwrap();
            assert!(
                values.len() == 16
                    && values.iter().all(|value| (value.as_f64().unwrap() - expected).abs() < 0.02)
            );
            expected = 2.0 * expected - 1.5 * expected.powi(3) + 0.5 * expected.powi(5);
        }
    }
    let [f16, bf16] = [1, 2].map(|way| records[way]["error"][4].as_f64().unwrap());
    assert!(0.0 < f16 && 2.0 * f16 < bf16 && bf16 < 0.02, "{f16} {bf16}");
    assert_drawn(&folder, "q/quality-flat.png");

    assert_eq!(
        folder.run(&format!("quality --json --backend {backend} g")).records()[0]["input"],
        "up"
    );
    for (arguments, words) in
        [("w --tensor bias", "--tensor must"), ("g --index 1", "has 1 matrices"), ("g-nan", "NaN")]
    {
        assert_says(folder.run(&format!("quality {arguments}")).stderr, &[words]);
    }
}

#[test]
fn the_committed_kernels_are_compared_with_the_edited_ones_of_a_check() {
    let (folder, shipped) = (Folder::new(), include_str!("../../reports/h100/kernels.jsonl"));
    let edited = shipped.replace(r#""build":"shipped""#, r#""build":"edited""#);
    fs::write(folder.path("committed.jsonl"), shipped).unwrap();
    let picture = |name: &str, after: &str| {
        fs::write(folder.path(&format!("{name}.jsonl")), after).unwrap();
        folder.run(&format!("report compare committed.jsonl {name}.jsonl --out {name}")).records();
        folder.read(&format!("{name}/compare-kernel.png"))
    };
    let of_both_builds = picture("both", &format!("{shipped}{edited}"));
    assert!(of_both_builds == picture("edited", &edited));
    assert!(of_both_builds != picture("shipped", shipped));
}

#[test]
fn a_memory_report_needs_no_gpu_and_agrees_with_the_plan() {
    let (folder, flags) =
        (Folder::new(), "--json --model qwen3-30b-a3b --weight-type bf16 --master-weights");
    let records =
        folder.run(&format!("report memory {flags} --layouts fsdp8_ep8 --out r")).records();
    let planned = folder.run(&format!("plan {flags} --layout fsdp8_ep8 --offload all")).records();
    assert_eq!(records[2]["ranks"][7]["forecast"], planned[planned.len() - 1]["ledger"]);
    folder.run("report all r --out again").records();
    assert_drawn(&folder, "r/memory-qwen3-30b-a3b.png");
    assert!(
        folder.read("again/memory-qwen3-30b-a3b.png") == folder.read("r/memory-qwen3-30b-a3b.png")
    );
    folder.run("report compare r r/memory.jsonl --out both").records();
    assert_drawn(&folder, "both/compare-memory.png");

    fs::write(folder.path("r/bad.jsonl"), "\n{\"format\": 1}").unwrap();
    let finished = folder.run("report all r --out none");
    assert_says(finished.stderr, &["bad.jsonl", "line 2", "job"]);
    assert_eq!((finished.status, folder.path("none").exists()), (Some(2), false));
}
