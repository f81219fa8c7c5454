//! `orthostep report`

mod memory;

use std::path::PathBuf;
use std::process::{Command, Stdio};

use clap::{Args, Subcommand};
use orthostep_reports::{self as reports, Report};

use crate::cli::input_files::InputFiles;
use crate::cli::output::{FAILED_CHECK, Output, SUCCESS, print};
use crate::cli::pictures::{RecordFolder, redraw, write_pictures};
use crate::lab::bench::environment::run_name;
use crate::lab::bench::records::{self, of_build};
use crate::{Error, Result};

#[derive(Subcommand)]
pub(super) enum ReportCommand {
    /// Device and host bytes by purpose, forecast for a model or drawn from records
    Memory(Box<memory::Memory>),
    /// Times against peers and floors, streams, layouts and segments. With no records it measures, on a GPU
    Timing(RecordFlags),
    /// Cases against backends and transports. With no records it runs the sweep
    Parity(RecordFlags),
    /// Every picture that the records allow
    #[command(mut_arg("records", |records| records.required(true)))]
    All(RecordFlags),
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
pub(super) struct RecordFlags {
    /// Files of JSON lines, or folders of .jsonl files
    #[arg(value_name = "RECORDS")]
    records: Vec<PathBuf>,
    /// Where the pictures go, with any records that were made for them
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

const REPORTS: [Report; 5] =
    [Report::Memory, Report::Timing, Report::Parity, Report::Quality, Report::Training];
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
            Self::Memory(memory) => memory.run(output),
            Self::Timing(flags) => flags.draw_or_measure(Report::Timing, "timing", &TIMINGS),
            Self::Parity(flags) => flags.draw_or_measure(Report::Parity, "parity", &["parity"]),
            Self::All(RecordFlags { records: sources, out }) => {
                let (records, mut wanted) = (records::read(sources)?, REPORTS.to_vec());
                wanted.retain(|&report| !records.lines(report).is_empty());
                if wanted.is_empty() {
                    let reason = "none is of a job that has a picture of its own";
                    return Err(Error::option("records", reason));
                }
                redraw(&wanted, &records, sources, out)
            }
            Self::Compare { before, after, out } => {
                let sources = Vec::from_iter([before].into_iter().chain(after).cloned());
                let whole = records::read(std::slice::from_ref(before))?;
                let (before, after) = match after {
                    Some(after) => (whole, records::read(std::slice::from_ref(after))?),
                    None => (of_build(before, "shipped")?, of_build(before, "edited")?),
                };
                let pictures = reports::render_comparison(&before, &after);
                write_pictures(pictures.map_err(records::report_error)?, &sources, out)
            }
        }
    }
}

impl RecordFlags {
    /// With no records given, runs these commands to make them, and keeps them under `name`.
    fn draw_or_measure(&self, report: Report, name: &str, commands: &[&str]) -> Result<u8> {
        if !self.records.is_empty() {
            return redraw(&[report], &records::read(&self.records)?, &self.records, &self.out);
        }
        let folder = RecordFolder::open(&self.out, name, InputFiles::default())?;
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
                    // No file is written, so what has been measured so far is printed.
                    lines.lines().for_each(print);
                    let advice = "see above; records from another machine can be given instead";
                    return Err(Error::driver(&format!("orthostep {arguments}"), advice));
                }
            }
        }
        folder.publish(report, &lines).map(|_| status)
    }
}
