//! Records that release 0.1 wrote are read whole.

use serde_json::Value;

use super::support::each_leaf;
use crate::schema::Record;

const RECORDS: &str = include_str!("../../../tests/data/release-0.1/records.jsonl");

/// What that release wrote for people and other programs, and did not read itself.
const UNREAD: &[(&str, &[&str])] = &[];

#[test]
fn every_value_reaches_the_typed_record() {
    // Names such as `write-back` become variants such as `WriteBack`.
    let plain = |text: &str| text.to_lowercase().replace('-', "");
    let mut lost = Vec::new();
    for line in RECORDS.lines() {
        let Record { job, environment, .. } = Record::parse(line).unwrap();
        let read = format!("{job:?} {environment:?}");
        let words = read.split([' ', ',', '(', ')', '[', ']']);
        let numbers: Vec<f64> = words.filter_map(|word| word.parse().ok()).collect();
        let unread = UNREAD.iter().find(|it| it.0 == job.name()).map_or(&[][..], |it| it.1);

        each_leaf("", &mut serde_json::from_str(line).unwrap(), &mut |key, value| {
            let found = match &*value {
                Value::Null => true,
                Value::Number(number) => numbers.contains(&number.as_f64().unwrap()),
                Value::String(text) => plain(&read).contains(&plain(text)),
                other => {
                    read.contains(&format!("{key}: {other}"))
                        || read.contains(&format!("{key}: Some({other})"))
                }
            };
            if !found && !["format", "job"].contains(&key) && !unread.contains(&key) {
                lost.push(format!("{} {key} = {value}", job.name()));
            }
        });
    }
    assert!(lost.is_empty(), "{lost:#?}");
}
