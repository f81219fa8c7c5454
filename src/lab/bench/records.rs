//! Reads files of records for the reports.

use std::path::{Path, PathBuf};

use orthostep_reports::{self as reports, Records};

use crate::inspect::read_text;
use crate::lab::model::files::files_in;
use crate::{Error, Result};

pub fn report_error(error: reports::Error) -> Error {
    Error::driver("the report", error)
}

/// Reads files, and the `.jsonl` files of folders.
pub fn read(given: &[PathBuf]) -> Result<Records> {
    Records::read(&files(given)?).map_err(report_error)
}

fn files(given: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for path in given {
        match files_in(path, "jsonl") {
            Ok(inside) if inside.is_empty() => {
                return Err(Error::file(path, "it has no .jsonl files"));
            }
            Ok(inside) => paths.extend(inside),
            Err(_) => paths.push(path.clone()),
        }
    }
    Ok(paths)
}

/// The records of one build, from a file of `kernels check` or a folder of them.
pub fn of_build(path: &Path, build: &str) -> Result<Records> {
    let texts = files(&[path.into()])?.into_iter().map(|file| read_text(&file));
    let text = texts.collect::<Result<Vec<_>>>()?.join("\n");
    let is_wanted = |line: &&str| {
        serde_json::from_str::<serde_json::Value>(line).is_ok_and(|record| record["build"] == build)
    };
    let lines: Vec<&str> = text.lines().filter(is_wanted).collect();
    if lines.is_empty() {
        let reason = format!("it has no {build} kernels; give a second set of records");
        return Err(Error::file(path, reason));
    }
    Records::parse(path, &lines.join("\n")).map_err(report_error)
}

pub fn from_lines(lines: &str) -> Result<Records> {
    Records::parse("the new records".as_ref(), lines).map_err(report_error)
}
