//! Printing. A closed pipe is not an error, and whole lines keep ranks' messages apart.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::sync::OnceLock;

use serde::Serialize;

use crate::{Error, Result};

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
