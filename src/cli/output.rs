//! Printing. A closed pipe is not an error, and whole lines keep ranks' messages apart.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::sync::OnceLock;

use serde::Serialize;
use serde_json::{Value, json};

use super::environment::environment;
use crate::kernel::Kit;
use crate::{Device, Error, Result, Settings};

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
    /// The digest of edited kernels.
    kernels: Option<&'static str>,
    inexact: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, kernels: None, inexact: false }
    }

    /// For records that are made with these settings' kernels.
    pub fn marked(self, settings: &Settings) -> Result<Self> {
        let sources = Kit::load(settings)?.sources;
        let kernels = sources.folder.as_ref().map(|folder| {
            note(format!("kernels: from {}, with digest {}", folder.display(), sources.digest));
            &*sources.digest.clone().leak()
        });
        Ok(Self { kernels, ..self }.inexact_if(settings.inexact))
    }

    pub fn inexact_if(self, inexact: bool) -> Self {
        if inexact && !self.inexact {
            note("inexact: these results come from kernels that round otherwise on purpose");
        }
        Self { inexact: self.inexact || inexact, ..self }
    }

    /// Printed with `--json` only.
    pub fn record(self, record: &impl Serialize) {
        if self.json {
            print(self.with_mark(json!(record)));
        }
    }

    /// [`Self::record`], for one that reports can draw. It says what it is, and where it was measured.
    /// Returns its line.
    pub fn measured(self, job: &str, device: &Device, fields: &impl Serialize) -> String {
        let mut record = json!({"format": RECORD_FORMAT, "job": job});
        if let (Value::Object(record), Value::Object(fields)) = (&mut record, json!(fields)) {
            record.extend(fields);
        }
        record["environment"] = environment(device);
        self.kernels.inspect(|digest| record["environment"]["kernels"] = json!(digest));
        self.record(&record);
        format!("{}\n", self.with_mark(record))
    }

    fn with_mark(self, mut record: Value) -> Value {
        record
            .as_object_mut()
            .filter(|_| self.inexact)
            .map(|fields| fields.insert("inexact".into(), true.into()));
        record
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

pub(super) fn mib(bytes: usize) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 20))
}

/// `1 step`, `2 steps`.
pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
