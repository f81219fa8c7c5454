//! Draws pictures, and says which files were written.

use std::path::{Path, PathBuf};

use orthostep_reports::Report;

use super::output::{SUCCESS, note};
use crate::Result;
use crate::lab::bench::records;
use crate::lab::model::files;

pub(super) fn list_drawn(drawn: orthostep_reports::Result<Vec<PathBuf>>) -> Result<u8> {
    let paths = drawn.map_err(records::report_error)?;
    paths.iter().for_each(|path| note(format!("wrote {}", path.display())));
    Ok(SUCCESS)
}

/// Writes new records to `NAME.jsonl` in the folder, and draws them there.
pub(super) fn publish(report: Report, name: &str, lines: &str, folder: &Path) -> Result<u8> {
    files::make_folder(folder)?;
    let path = folder.join(name).with_extension("jsonl");
    files::write_bytes(&path, lines.as_bytes())?;
    note(format!("wrote {}", path.display()));
    list_drawn(orthostep_reports::draw(report, &records::from_lines(lines)?, folder))
}
