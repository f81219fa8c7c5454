//! `orthostep report`

mod memory;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use clap::{Args, Subcommand};
use orthostep_reports::{self as reports, Records, Report};

use super::environment::run_name;
use super::output::{Output, note};
use super::{FAILED_CHECK, SUCCESS};
use crate::lab::files;
use crate::{Error, Result};

#[derive(Subcommand)]
pub(super) enum ReportCommand {
    /// Device and host bytes by purpose, forecast for a model or drawn from records
    Memory(Box<memory::Memory>),
    /// Times against peers and floors, streams, layouts and segments. With no records it measures, on a GPU
    Timing(Given),
    /// Cases against backends and transports. With no records it runs the sweep
    Parity(Given),
    /// Every picture that the records allow
    All {
        /// Files of JSON lines, or folders of .jsonl files
        #[arg(value_name = "RECORDS", required = true)]
        records: Vec<PathBuf>,
        /// Where the pictures go
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Two sets of records side by side, flagged if they are from different runs
    Compare {
        /// A file of JSON lines, or a folder of .jsonl files
        before: PathBuf,
        /// The same. Without it, the shipped and the edited kernels of the first are compared
        after: Option<PathBuf>,
        /// Where the pictures go
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
}

#[derive(Args)]
pub(super) struct Given {
    /// Files of JSON lines, or folders of .jsonl files
    #[arg(value_name = "RECORDS")]
    records: Vec<PathBuf>,
    /// Where the pictures go, with any records that were made for them
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

const TIMINGS: [&str; 6] = [
    "bench orthogonalize",
    "bench step",
    "bench offload",
    "bench layouts",
    "bench segments",
    "timeline --model llama-1b --offload state",
];

impl ReportCommand {
    pub fn run(&self, output: Output) -> Result<u8> {
        match self {
            Self::Memory(memory) => memory.run(output).map(|()| SUCCESS),
            Self::Timing(given) => given.draw_or_measure(Report::Timing, &TIMINGS),
            Self::Parity(given) => given.draw_or_measure(Report::Parity, &["parity"]),
            Self::All { records, out } => {
                let records = read(records)?;
                let all = [
                    Report::Memory,
                    Report::Timing,
                    Report::Parity,
                    Report::Quality,
                    Report::Training,
                ];
                let wanted: Vec<_> =
                    all.into_iter().filter(|&report| !records.lines(report).is_empty()).collect();
                if wanted.is_empty() {
                    return Err(Error::option(
                        "records",
                        "none is of a job that has a picture of its own",
                    ));
                }
                wanted
                    .into_iter()
                    .try_for_each(|report| announce(reports::draw(report, &records, out)))
                    .map(|()| SUCCESS)
            }
            Self::Compare { before, after, out } => {
                let whole = read(std::slice::from_ref(before))?;
                let (before, after) = match after {
                    Some(after) => (whole, read(std::slice::from_ref(after))?),
                    None => (of_build(before, "shipped")?, of_build(before, "edited")?),
                };
                announce(reports::compare(&before, &after, out)).map(|()| SUCCESS)
            }
        }
    }
}

impl Given {
    fn draw_or_measure(&self, report: Report, commands: &[&str]) -> Result<u8> {
        if !self.records.is_empty() {
            return announce(reports::draw(report, &read(&self.records)?, &self.out))
                .map(|()| SUCCESS);
        }
        make_folder(&self.out)?;
        let (mut lines, mut status) = (String::new(), SUCCESS);
        for arguments in commands {
            let run = || {
                let mut command = Command::new(std::env::current_exe()?);
                command.args(arguments.split(' ')).arg("--json").env("ORTHOSTEP_RUN", run_name());
                command.stdin(Stdio::null()).stderr(Stdio::inherit()).output()
            };
            let finished = run().map_err(|error| Error::driver(arguments, error))?;
            lines += &String::from_utf8_lossy(&finished.stdout);
            match finished.status.code() {
                Some(0) => {}
                Some(1) => status = FAILED_CHECK,
                _ => {
                    // What has been measured so far is kept.
                    Some(&lines)
                        .filter(|lines| !lines.is_empty())
                        .map_or(Ok(()), |lines| publish(report, lines, &self.out))?;
                    return Err(Error::driver(
                        &format!("orthostep {arguments}"),
                        "see above; records from another machine can be given instead",
                    ));
                }
            }
        }
        publish(report, &lines, &self.out).map(|()| status)
    }
}

fn read(given: &[PathBuf]) -> Result<Records> {
    let mut paths = Vec::new();
    for path in given {
        let Ok(folder) = path.read_dir() else {
            paths.push(path.clone());
            continue;
        };
        let inside = folder.flatten().map(|entry| entry.path());
        let mut inside: Vec<_> =
            inside.filter(|path| path.extension().is_some_and(|end| end == "jsonl")).collect();
        if inside.is_empty() {
            return Err(Error::file(path, "it has no .jsonl files"));
        }
        inside.sort();
        paths.extend(inside);
    }
    Records::read(&paths).map_err(failed)
}

/// The lines of one build, from a file of `kernels check`.
fn of_build(path: &Path, build: &str) -> Result<Records> {
    let text = crate::text::read_text(path)?;
    let is_wanted = |line: &&str| {
        serde_json::from_str::<serde_json::Value>(line).is_ok_and(|record| record["build"] == build)
    };
    let lines: Vec<&str> = text.lines().filter(is_wanted).collect();
    if lines.is_empty() {
        return Err(Error::file(
            path,
            format!("it has no {build} kernels; give a second set of records"),
        ));
    }
    Records::parse(path, &lines.join("\n")).map_err(failed)
}

pub(super) fn parsed(lines: &str) -> Result<Records> {
    Records::parse("the new records".as_ref(), lines).map_err(failed)
}

/// Writes records that have just been made, and draws them.
pub(super) fn publish(report: Report, lines: &str, folder: &Path) -> Result<()> {
    make_folder(folder)?;
    let is_timeline = lines.lines().all(|line| line.contains(r#""job":"timeline""#));
    let name = if is_timeline { "timeline".into() } else { format!("{report:?}").to_lowercase() };
    let path = folder.join(name).with_extension("jsonl");
    files::write_bytes(&path, lines.as_bytes())?;
    note(format!("wrote {}", path.display()));
    announce(reports::draw(report, &parsed(lines)?, folder))
}

fn make_folder(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)
        .map_err(|error| Error::file(folder, format!("cannot be written: {error}")))
}

fn announce(drawn: reports::Result<Vec<PathBuf>>) -> Result<()> {
    drawn.map_err(failed)?.iter().for_each(|path| note(format!("wrote {}", path.display())));
    Ok(())
}

pub(super) fn failed(error: reports::Error) -> Error {
    Error::driver("the report", error)
}
