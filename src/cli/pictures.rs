//! Puts pictures and their records in a folder, and says which files were written.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use orthostep_reports::{self as reports, Records, Report};

use super::input_files::InputFiles;
use super::output::{SUCCESS, note};
use super::staging::Staging;
use crate::Result;
use crate::inspect::{cannot_write, read_text};
use crate::lab::bench::records::{self, report_error};
use crate::lab::model::files;

/// Each with its name in the folder.
type Files = Vec<(String, Vec<u8>)>;

/// Draws records that were read from `sources`.
pub(super) fn redraw(
    wanted: &[Report],
    records: &Records,
    sources: &[PathBuf],
    folder: &Path,
) -> Result<u8> {
    let all = wanted.iter().map(|&report| reports::render(report, records).map_err(report_error));
    write_pictures(all.collect::<Result<Vec<_>>>()?.concat(), sources, folder)
}

/// `sources` are the files and folders of records that the pictures are of.
pub(super) fn write_pictures(pictures: Files, sources: &[PathBuf], folder: &Path) -> Result<u8> {
    let inside = sources.iter().flat_map(|path| files::files_in(path, "jsonl")).flatten();
    let inputs = InputFiles::default().with(sources).with(inside);
    commit(Staging::in_folder(&inputs, folder)?, pictures, folder)
}

fn commit(mut staging: Staging, files: Files, folder: &Path) -> Result<u8> {
    files.iter().try_for_each(|(name, bytes)| staging.add(&folder.join(name), bytes))?;
    staging.commit()?.iter().for_each(|path| note(format!("wrote {}", path.display())));
    Ok(SUCCESS)
}

/// A folder whose `NAME.jsonl` is to get new records, after those that it has.
pub(super) struct RecordFolder<'a> {
    folder: &'a Path,
    file: PathBuf,
    inputs: InputFiles,
}

impl<'a> RecordFolder<'a> {
    /// Fails now if records could not be added later.
    pub fn open(folder: &'a Path, name: &str, inputs: InputFiles) -> Result<Self> {
        let this = Self { folder, file: folder.join(name).with_extension("jsonl"), inputs };
        this.stage("").map(drop)?;
        Ok(this)
    }

    /// Adds the records, and draws them.
    pub fn publish(&self, report: Report, lines: &str) -> Result<u8> {
        self.publish_with(report, lines, |_| Ok(Vec::new()))
    }

    /// `more` makes other files, from the old records and the new.
    pub fn publish_with(
        &self,
        report: Report,
        lines: &str,
        more: impl FnOnce(&Records) -> reports::Result<Files>,
    ) -> Result<u8> {
        let pictures =
            reports::render(report, &records::from_lines(lines)?).map_err(report_error)?;
        let (staging, all) = self.stage(lines)?;
        commit(staging, [pictures, more(&all).map_err(report_error)?].concat(), self.folder)
    }

    fn stage(&self, lines: &str) -> Result<(Staging<'_>, Records)> {
        let mut staging = Staging::in_folder(&self.inputs, self.folder)?;
        self.inputs.protect(&self.file)?;
        let old = if self.file.exists() { read_text(&self.file)? } else { String::new() };
        // A line that comes again moves to the end, since the last record of a thing is the one drawn.
        let new: HashSet<&str> = lines.lines().collect();
        let kept = old.lines().filter(|line| !new.contains(line));
        let text = String::from_iter(kept.flat_map(|line| [line, "\n"]).chain([lines]));
        let all = Records::parse(&self.file, &text).map_err(|error| {
            cannot_write(&self.file, format!("records can only be added to records: {error}"))
        })?;
        staging.add(&self.file, text.as_bytes()).map(|()| (staging, all))
    }
}
