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

mod draw;
mod drawing;
mod error;
mod files;
mod pictures;
mod records;
mod report;
mod schema;
#[cfg(test)]
mod tests;
mod trace;

pub use draw::{compare, draw, render, render_comparison};
pub use error::{Error, Result};
pub use records::Records;
pub use report::Report;
pub use trace::chrome_trace;
