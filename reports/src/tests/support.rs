//! What the tests share.

use std::{fs, path::Path};

use serde_json::Value;

use crate::{Records, Report, pictures, pictures::Picture};

pub const REPORTS: [Report; 5] =
    [Report::Memory, Report::Timing, Report::Parity, Report::Quality, Report::Training];

pub fn text(values: &[Value]) -> String {
    values.iter().map(|value| format!("{value}\n")).collect()
}

pub fn records(values: &[Value]) -> Records {
    Records::parse("made-up.jsonl".as_ref(), &text(values)).unwrap()
}

/// The records of one file of `h100/`.
pub fn committed(name: &str) -> Vec<Value> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("h100/{name}.jsonl"));
    fs::read_to_string(path).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

pub fn picture(name: &str, values: &[Value]) -> Picture {
    reports(&records(values)).into_iter().find(|picture| picture.name == name).unwrap()
}

/// All that the reports of `values` say.
pub fn report(values: &[Value]) -> String {
    words(&reports(&records(values)))
}

#[track_caller]
pub fn assert_says(words: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(words.contains(phrase), "{phrase:?} is not in {words:?}");
    }
}

pub fn reports(records: &Records) -> Vec<Picture> {
    REPORTS.into_iter().flat_map(|report| pictures::of(report, records)).collect()
}

/// Every report of `before`, and its comparison with `after`.
pub fn everything(before: &[Value], after: &[Value]) -> Vec<Picture> {
    let before = records(before);
    let mut all = reports(&before);
    all.extend(pictures::compare::draw(&before, &records(after)));
    all
}

/// All that the pictures say, with wrapped lines joined again.
pub fn words(pictures: &[Picture]) -> String {
    let texts = pictures.iter().flat_map(|picture| &picture.canvas.texts);
    Vec::from_iter(texts.map(|text| text.words.as_str())).join(" ")
}

/// `value` with the field at each JSON pointer set, whether or not it was there.
pub fn with(mut value: Value, changes: &[(&str, Value)]) -> Value {
    for (pointer, new) in changes {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        match value.pointer_mut(parent).unwrap() {
            Value::Array(items) => items[key.parse::<usize>().unwrap()] = new.clone(),
            object => object[key] = new.clone(),
        }
    }
    value
}

/// Calls `change` with each leaf of `value`, and the name of the field that holds it.
pub fn each_leaf(key: &str, value: &mut Value, change: &mut impl FnMut(&str, &mut Value)) {
    match value {
        Value::Object(fields) => fields.iter_mut().for_each(|(key, it)| each_leaf(key, it, change)),
        Value::Array(items) => items.iter_mut().for_each(|it| each_leaf(key, it, change)),
        leaf => change(key, leaf),
    }
}
