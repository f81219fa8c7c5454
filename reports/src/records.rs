//! Reads files of records, and picks out the ones to draw.

use std::{
    collections::HashMap,
    fs,
    hash::Hash,
    ops::Deref,
    path::{Path, PathBuf},
};

use crate::{
    Error, Report, Result,
    schema::{Job, Record},
};

/// Checked records, in the order in which they were read.
#[derive(Debug, Default)]
pub struct Records {
    records: Vec<Record>,
}

/// A record chosen for drawing, seen as the fields of its job.
pub(crate) struct Entry<'a, T> {
    pub record: &'a Record,
    /// How many other records of the same thing it stands in for.
    pub repeats: usize,
    fields: &'a T,
}

impl<T> Deref for Entry<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.fields
    }
}

impl Records {
    /// Reads files of JSON lines, in order.
    ///
    /// # Errors
    ///
    /// If a file cannot be read, or as [`Records::parse`].
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut all = Self::default();
        for path in paths {
            let bytes = fs::read(path).map_err(|cause| Error::file("read", path, cause))?;
            all.records.extend(Self::parse(path, &decode(path, bytes)?)?.records);
        }
        Ok(all)
    }

    /// Parses JSON lines. `name` is only used in messages.
    ///
    /// # Errors
    ///
    /// At the first line that is not a valid record, with its number and the cause.
    pub fn parse(name: &Path, text: &str) -> Result<Self> {
        // Files joined by `cat` have byte-order marks in the middle.
        let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim_end());
        let parse = |(text, line)| {
            Record::parse(text).map_err(|cause| Error::Record { path: name.into(), line, cause })
        };
        let records = lines.zip(1..).filter(|(text, _)| !text.is_empty()).map(parse);
        Ok(Self { records: records.collect::<Result<_>>()? })
    }

    /// The original lines that `report` draws from, each ending in a line feed.
    pub fn lines(&self, report: Report) -> String {
        let drawn = self.records.iter().filter(|record| report.jobs().contains(&record.job.name()));
        drawn.flat_map(|record| [&record.line, "\n"]).collect()
    }

    /// One entry for each thing measured: its last record, except that a pass hides no failure.
    pub(crate) fn select<T>(&self, pick: impl Fn(&Job) -> Option<&T>) -> Vec<Entry<'_, T>> {
        let picked = self.records.iter().filter_map(|record| Some((record, pick(&record.job)?)));
        let failed = |job: &Job| match job {
            Job::Parity(parity) => !parity.equal,
            Job::Doctor(doctor) => !doctor.is_equal(),
            _ => false,
        };
        grouped(picked, |(record, _)| record.job.identity())
            .into_iter()
            .filter_map(|same| {
                let &(record, fields) =
                    same.iter().max_by_key(|(record, _)| failed(&record.job))?;
                Some(Entry { record, repeats: same.len() - 1, fields })
            })
            .collect()
    }
}

/// The entries of one variant of [`Job`].
macro_rules! select {
    ($records:expr, $job:ident) => {
        $records.select(|job| match job {
            $crate::schema::Job::$job(fields) => Some(fields),
            _ => None,
        })
    };
}
pub(crate) use select;

/// Groups, none empty, in the order in which their keys first appear.
pub(crate) fn grouped<T, K: Hash + Eq>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<Vec<T>> {
    let mut places = HashMap::new();
    let mut groups: Vec<Vec<T>> = Vec::new();
    for item in items {
        let place = *places.entry(key(&item)).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(item);
    }
    groups
}

/// Each value once, in the order of first appearance.
pub(crate) fn distinct<T: Hash + Eq + Clone>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    grouped(items, T::clone).into_iter().filter_map(|mut same| same.pop()).collect()
}

fn decode(path: &Path, bytes: Vec<u8>) -> Result<String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        Ok(String::from_utf16_lossy(&units))
    };
    match bytes[..] {
        // What `>` writes in Windows PowerShell.
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = valid.split(|&byte| byte == b'\n').count();
            Error::Record { path: path.into(), line, cause: "the text is not UTF-8".into() }
        }),
    }
}
