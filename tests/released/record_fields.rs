//! No field of a record of format 1 is lost on reading.

use std::fs;

use orthostep_reports::Records;
use serde_json::{Value, json};

use crate::support::stored;

/// For each job, what that release wrote for people and other programs, and did not read itself.
const UNREAD: &[(&str, &str)] = &[
    ("kernel", "/finding /runs /variants/0"),
    ("offload", "/runs"),
    ("oracle", "/ms /multiply_adds_a_second /peer /side /simd /threads /workload"),
    ("orthogonalize", "/environment/torch"),
    ("parity", "/mismatch /registration /replay /resumed_from /seed"),
    ("step", "/environment/torch"),
    ("training", "/environment/torch"),
];

/// The JSON pointer of each plain value in `value`. An array's first item stands for the rest.
fn pointers(prefix: String, value: &Value) -> Vec<String> {
    match value {
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, it)| pointers(format!("{prefix}/{key}"), it)).collect()
        }
        Value::Array(items) if !items.is_empty() => pointers(format!("{prefix}/0"), &items[0]),
        _ => vec![prefix],
    }
}

/// The reader skips a field that it does not know. So a field is read only if a value of the wrong
/// type there is refused.
#[test]
fn every_field_that_the_release_read_is_still_read() {
    let (file, mut skipped) = (stored("records.jsonl"), Vec::new());
    let parse = |record: &Value| Records::parse(&file, &record.to_string());
    for line in fs::read_to_string(&file).unwrap().lines() {
        let record: Value = serde_json::from_str(line).unwrap();
        parse(&record).unwrap();
        let job = record["job"].as_str().unwrap();
        let unread = UNREAD.iter().find(|it| it.0 == job).map_or("", |it| it.1);
        for pointer in pointers(String::new(), &record) {
            let mut wrong = record.clone();
            *wrong.pointer_mut(&pointer).unwrap() = json!({"wrong": "type"});
            let is_read = parse(&wrong).is_err();
            if !is_read && !unread.split(' ').any(|it| it == pointer) {
                skipped.push(format!("{job} {pointer}"));
            }
        }
    }
    assert!(skipped.is_empty(), "{skipped:#?}");
}
