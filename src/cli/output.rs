//! Printing. A closed pipe is not an error, and whole lines keep ranks' messages apart.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::sync::OnceLock;

use serde::Serialize;
use serde_json::{Value, json};

use super::environment::environment;
use crate::{Device, Error, Result};

/// Of the records that reports are drawn from.
const RECORD_FORMAT: u32 = 1;

pub(super) fn note(message: impl Display) {
    std::io::stderr().write_all(format!("{message}\n").as_bytes()).ok();
}

/// The first failure to print a result. The command finishes its work, and then reports it.
static FAILURE: OnceLock<String> = OnceLock::new();

fn print(line: impl Display) {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => _ = FAILURE.set(error.to_string()),
        _ => {}
    }
}

pub(super) fn check_printed() -> Result<()> {
    FAILURE.get().map_or(Ok(()), |reason| Err(Error::driver("writing to standard output", reason)))
}

#[derive(Clone, Copy)]
pub(super) struct Output {
    pub json: bool,
}

impl Output {
    /// Printed with `--json` only.
    pub fn record(self, record: &impl Serialize) {
        if let Some(line) = self.json.then(|| serde_json::to_string(record).ok()).flatten() {
            print(line);
        }
    }

    /// [`Self::record`], for one that reports can draw.
    pub fn measured(self, job: &str, device: &Device, fields: &impl Serialize) {
        self.record(&labelled(job, device, fields));
    }

    /// Printed without `--json` only.
    pub fn text(self, line: impl Display) {
        if !self.json {
            print(line);
        }
    }

    /// Columns whose heading starts with `>` are aligned to the right.
    pub fn table<const N: usize>(self, headings: [&str; N], rows: &[[String; N]]) {
        let titles = headings.map(|heading| heading.trim_start_matches('>').to_owned());
        let all = || [&titles].into_iter().chain(rows);
        let widths: [usize; N] = std::array::from_fn(|column| {
            all().map(|row| row[column].chars().count()).max().unwrap_or(0)
        });
        for row in all() {
            let cells = (0..N).map(|column| match (&row[column], widths[column]) {
                (cell, width) if headings[column].starts_with('>') => format!("{cell:>width$}"),
                (cell, width) => format!("{cell:width$}"),
            });
            self.text(cells.collect::<Vec<_>>().join("  ").trim_end());
        }
    }
}

/// A record: these fields, with what they are and where they were measured.
pub(super) fn labelled(job: &str, device: &Device, fields: &impl Serialize) -> Value {
    let mut record = json!({"format": RECORD_FORMAT, "job": job});
    if let (Value::Object(record), Value::Object(fields)) = (&mut record, json!(fields)) {
        record.extend(fields);
    }
    record["environment"] = environment(device);
    record
}

pub(super) fn mib(bytes: usize) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 20))
}

/// `1 step`, `2 steps`.
pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
