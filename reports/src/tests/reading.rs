//! What is accepted as a record, and what is said of the rest.

use std::fs;

use rstest::rstest;
use serde_json::{Value, json};

use super::{
    fit::is_on_page,
    made_up,
    support::{REPORTS, everything, records, text, with, words},
};
use crate::{Records, Report, Result, chrome_trace, schema::Job};

fn read(bytes: &[u8]) -> Result<Records> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.jsonl");
    fs::write(&path, bytes).unwrap();
    Records::read(&[path])
}

fn example(job: &str) -> Value {
    made_up::one_of_each().into_iter().find(|record| record["job"] == job).unwrap()
}

/// What is said of `line` when it follows a good record and a blank line.
fn cause(line: &[u8]) -> String {
    let bytes = [text(&[example("step")]).as_bytes(), b"\n", line].concat();
    let message = read(&bytes).unwrap_err().to_string();
    message.split_once("run.jsonl, line 3: ").unwrap_or_else(|| panic!("{message}")).1.into()
}

/// The JSON pointer of everything inside `value`, with the first two items of each list.
fn pointers(prefix: &str, value: &Value) -> Vec<String> {
    let inside: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(key, it)| (key.clone(), it)).collect(),
        Value::Array(items) => (0..2).map(|place| place.to_string()).zip(items).collect(),
        _ => Vec::new(),
    };
    let below = |(key, it): (String, &Value)| {
        let pointer = format!("{prefix}/{key}");
        [pointers(&pointer, it), vec![pointer]].concat()
    };
    inside.into_iter().flat_map(below).collect()
}

#[rstest]
#[case::crlf(|text: &str| text.replace('\n', "\r\n").into())]
#[case::mark(|text: &str| format!("\u{feff}{text}").into())]
#[case::joined(|text: &str| text.replace('\n', "\r\n\u{feff}").into())]
#[case::blank_lines(|text: &str| text.replace('\n', " \n\t\n").into())]
#[case::no_last_line_feed(|text: &str| text.trim_end().into())]
#[case::utf16_little(|text: &str| utf16(text, u16::to_le_bytes))]
#[case::utf16_big(|text: &str| utf16(text, u16::to_be_bytes))]
fn a_file_reads_the_same_however_it_was_saved(#[case] save: fn(&str) -> Vec<u8>) {
    let all = made_up::one_of_each();
    let saved = read(&save(&text(&all))).unwrap();
    assert_eq!(REPORTS.map(|it| saved.lines(it)), REPORTS.map(|it| records(&all).lines(it)));
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
}

#[test]
fn a_reports_lines_are_its_own_records_unchanged() {
    let all = records(&made_up::one_of_each());
    assert_eq!(all.lines(Report::Memory), text(&["memory", "host", "pinning"].map(example)));
    assert_eq!(all.lines(Report::Training), text(&[example("training")]));
}

#[test]
fn unknown_fields_are_ignored_at_every_depth() {
    for record in made_up::one_of_each() {
        let places = pointers("", &record).into_iter().chain([String::new()]);
        let objects = places.filter(|place| record.pointer(place).unwrap().is_object());
        let more = objects.fold(record.clone(), |record, place| {
            with(record, &[(&format!("{place}/novel"), json!([1, {"a": null}]))])
        });
        assert_eq!(words(&everything(&[more], &[])), words(&everything(&[record], &[])));
    }
}

#[rstest]
#[case(b"{\"format\": 1, \"job", "not valid JSON: EOF while parsing a string at column 18")]
#[case(b"{\"ms\": NaN}", "not valid JSON: expected value at column 8")]
#[case(b"[1]", "expected one JSON object on each line")]
#[case(b"{\"job\": \"\xe9\"}", "the text is not UTF-8")]
#[case(b"{}", "missing field `format`")]
#[case(b"{\"format\": 2}", "format 2 is newer than 1: update orthostep")]
#[case(&[b'['; 100_000], "not valid JSON: recursion limit exceeded at column 128")]
fn a_broken_line_is_named_with_its_cause(#[case] line: &[u8], #[case] expected: &str) {
    assert_eq!(cause(line), expected);
}

#[rstest]
#[case("step", "/job", json!("stpe"), "unknown job \"stpe\", expected one of orthogonalize, step")]
#[case("step", "/ms", json!(-1), "ms: expected 0 or a number from 1e-12 to 1e12, found -1.0")]
#[case("step", "/spread_ms", json!([2, 1]), "spread_ms: expected [low, high], found [2, 1]")]
#[case("step", "/environment/version", Value::Null, "environment: missing field `version`")]
#[case("offload", "/offload", json!("some"), "offload: unknown variant `some`, expected one of")]
#[case("memory", "/ranks", json!([]), "ranks: expected at least one rank")]
#[case("memory", "/ranks/0/rank", json!(1), "ranks[0]: expected rank 0, found rank 1")]
#[case("memory", "/ranks_a_host", json!(0), "ranks_a_host: expected a whole number from 1")]
#[case("memory", "/ranks/0/forecast/state_bytes", json!(0.5), "ranks[0].forecast.state_bytes: ")]
#[case("host", "/phases", json!([]), "phases: expected at least one phase")]
#[case("timeline", "/rank", json!(1), "rank: expected less than 1, found 1")]
#[case("timeline", "/spans/1/end_ms", json!(0), "spans[1]: end_ms is before start_ms")]
#[case("quality", "/error", json!([0.1]), "singular_values: expected 2 entries")]
#[case("ranking", "/gflop", json!(0), "gflop: expected more than 0")]
#[case("ranking", "/distance", json!(-1), "distance: expected 0 or more, found -1.0")]
#[case("ranking", "/diverged", json!(49), "diverged: expected at most the 48 matrices, found 49")]
#[case("training", "/steps", json!(9), "loss: expected 9 entries (one for each step), found 1")]
fn a_bad_field_is_named_with_its_cause(
    #[case] job: &str,
    #[case] pointer: &str,
    #[case] value: Value,
    #[case] expected: &str,
) {
    let cause = cause(with(example(job), &[(pointer, value)]).to_string().as_bytes());
    assert!(cause.starts_with(expected), "{cause}");
}

#[rstest]
#[case("orthogonalize", "/shape")]
#[case("orthogonalize", "/error")]
#[case("orthogonalize", "/same_in_batches")]
#[case("parity", "/mismatch")]
#[case("parity", "/kernels")]
fn an_old_record_may_use_a_newer_fields_name_for_something_else(
    #[case] job: &str,
    #[case] pointer: &str,
) {
    let mut plain = example(job);
    plain.as_object_mut().unwrap().remove(&pointer[1..]);
    let own = with(plain.clone(), &[(pointer, json!("my own note"))]);
    assert_eq!(words(&everything(&[own], &[])), words(&everything(&[plain], &[])));
}

#[test]
fn a_missing_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("absent.jsonl");
    let message = Records::read(std::slice::from_ref(&path)).unwrap_err().to_string();
    assert!(message.starts_with(&format!("cannot read {}: ", path.display())), "{message}");
}

#[test]
fn any_value_in_any_field_is_refused_or_drawn() {
    let odd = json!([
        null,
        true,
        "",
        [],
        [[]],
        {},
        0,
        -1,
        1e-300,
        1e-12,
        1e12,
        1e308,
        u32::MAX,
        1_u64 << 53,
        u64::MAX
    ]);
    let optional = [made_up::own_function(1).remove(0), made_up::failed_parity("dp8", "w")];
    for record in made_up::one_of_each().into_iter().chain(optional) {
        for pointer in pointers("", &record) {
            for value in odd.as_array().unwrap() {
                let line = with(record.clone(), &[(&pointer, value.clone())]);
                match Records::parse("odd".as_ref(), &line.to_string()) {
                    Err(error) => assert!(error.to_string().starts_with("odd, line 1: ")),
                    Ok(parsed) => {
                        assert_eq!(chrome_trace(&parsed).is_ok(), record["job"] == "timeline");
                        for picture in everything(&[line], std::slice::from_ref(&record)) {
                            assert!(is_on_page(&picture.canvas), "{pointer}: {value}");
                        }
                    }
                }
            }
        }
    }
}

#[test]
fn the_manual_lists_each_jobs_required_fields() {
    let manual = include_str!("../../../docs/records.md");
    let all = made_up::one_of_each();
    assert_eq!(Vec::from_iter(all.iter().map(|it| it["job"].as_str().unwrap())), Job::NAMES);
    for record in all {
        let fields = record.as_object().unwrap();
        let is_required = |key: &&str| {
            let mut rest = fields.clone();
            rest.remove(*key);
            Records::parse("".as_ref(), &Value::Object(rest).to_string()).is_err()
        };
        let own = fields.keys().map(String::as_str);
        let own = own.filter(|key| !["format", "job", "environment"].contains(key));
        let mut required: Vec<_> = own.filter(is_required).collect();

        let job = format!("`{}`", record["job"].as_str().unwrap());
        let mut rows = manual.lines().map(|line| Vec::from_iter(line.split('|')));
        let row = rows.find(|cells| cells.get(1).is_some_and(|it| it.contains(&job))).unwrap();
        let mut listed: Vec<_> = row[2].split('`').skip(1).step_by(2).collect();
        required.sort_unstable();
        listed.sort_unstable();
        assert_eq!(listed, required, "{job}");
    }
}
