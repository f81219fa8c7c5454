//! From records to picture files.

use std::path::{Path, PathBuf};

use crate::{Records, Report, Result, files, pictures};

/// Draws every picture of `report` for which there are records, and returns their paths.
///
/// `folder` is made if need be. Each file appears whole or not at all.
///
/// # Errors
///
/// If no record belongs to the report, if a picture would be too tall, or if writing fails.
pub fn draw(report: Report, records: &Records, folder: &Path) -> Result<Vec<PathBuf>> {
    files::save(&pictures::of(report, records), report.jobs(), folder)
}

/// The file names and bytes that [`draw`] writes.
#[doc(hidden)]
pub fn render(report: Report, records: &Records) -> Result<Vec<(String, Vec<u8>)>> {
    files::encode(&pictures::of(report, records), report.jobs())
}

/// Draws two sets of records side by side, one picture for each job, and returns their paths.
///
/// # Errors
///
/// If neither side has a record with figures, or if writing fails.
pub fn compare(before: &Records, after: &Records, folder: &Path) -> Result<Vec<PathBuf>> {
    let jobs = pictures::compare::jobs();
    files::save(&pictures::compare::draw(before, after), &jobs, folder)
}

/// The file names and bytes that [`compare`] writes.
#[doc(hidden)]
pub fn render_comparison(before: &Records, after: &Records) -> Result<Vec<(String, Vec<u8>)>> {
    files::encode(&pictures::compare::draw(before, after), &pictures::compare::jobs())
}
