//! Draws orthostep's records as PNG pictures, with no GPU and no system fonts.
//!
//! Records are JSON lines, in the format that `docs/records.md` gives.
//!
//! ```no_run
//! use orthostep_reports::{Records, Report, draw};
//!
//! let records = Records::read(&["timing.jsonl".into()])?;
//! for picture in draw(Report::Timing, &records, "pictures".as_ref())? {
//!     println!("{}", picture.display());
//! }
//! # Ok::<(), orthostep_reports::Error>(())
//! ```
//!
//! A line becomes a typed record (`schema`), records become a page of shapes and measured text
//! (`pictures`, with the parts in `drawing`), and only then does a page become pixels.

mod drawing;
mod error;
mod files;
mod pictures;
mod records;
mod schema;
#[cfg(test)]
mod tests;
mod trace;

use std::path::{Path, PathBuf};

pub use error::{Error, Result};
pub use records::Records;
pub use trace::chrome_trace;

/// A family of pictures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    /// Where the bytes go: the jobs `memory`, `host` and `pinning`.
    Memory,
    /// Where the time goes: `orthogonalize`, `step`, `offload`, `timeline`, `layout`, `segments`.
    Timing,
    /// Which cases give the same bits: the job `parity`.
    Parity,
    /// Singular values and error after each iteration: the job `quality`.
    Quality,
    /// Loss curves, with the optimizer's time and the peak memory: the job `training`.
    Training,
}

impl Report {
    fn jobs(self) -> &'static [&'static str] {
        match self {
            Self::Memory => &["memory", "host", "pinning"],
            Self::Timing => &["orthogonalize", "step", "offload", "timeline", "layout", "segments"],
            Self::Parity => &["parity"],
            Self::Quality => &["quality"],
            Self::Training => &["training"],
        }
    }
}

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

/// Draws two sets of records side by side, one picture for each job, and returns their paths.
///
/// # Errors
///
/// If neither side has a record with figures, or if writing fails.
pub fn compare(before: &Records, after: &Records, folder: &Path) -> Result<Vec<PathBuf>> {
    let jobs = pictures::compare::jobs();
    files::save(&pictures::compare::draw(before, after), &jobs, folder)
}
