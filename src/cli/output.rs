//! Printing. A closed pipe is not an error. Messages are written whole, so ranks' do not interleave.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::sync::{LazyLock, OnceLock};

use indicatif::MultiProgress;
use serde::Serialize;
use serde_json::{Value, json};

use super::table::{Row, render};
use crate::inspect::KernelConfig;
use crate::lab::bench::environment;
use crate::lab::launch::Backend;
use crate::{Device, Error, Result, Settings, TensorCore};

/// Exit statuses.
pub(super) const SUCCESS: u8 = 0;
pub(super) const FAILED_CHECK: u8 = 1;
pub(super) const BAD_INPUT: u8 = 2;

/// The format version of the records that reports are drawn from.
const RECORD_FORMAT: u32 = 1;

/// The progress bars, which make way for whatever is printed.
pub(super) static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub(super) fn note(message: impl Display) {
    BARS.suspend(|| std::io::stderr().write_all(format!("{message}\n").as_bytes()).ok());
}

/// The first failure to print a result. The command finishes its work, and then reports it.
static FAILURE: OnceLock<String> = OnceLock::new();

pub(super) fn print(line: impl Display) {
    match BARS.suspend(|| writeln!(std::io::stdout(), "{line}")) {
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
    /// The digest of edited kernels.
    kernels: Option<&'static str>,
    inexact: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, kernels: None, inexact: false }
    }

    /// Marks later records with these settings' kernels, if they are edited or inexact.
    pub fn marked(self, settings: &Settings) -> Result<Self> {
        let sources = KernelConfig::load(settings)?.sources;
        for name in sources.strays() {
            note(format!(
                "{name} is never compiled: only the exported .cu files and .cuh headers are"
            ));
        }
        let kernels = sources.folder.as_ref().map(|folder| {
            note(format!("kernels: from {}, with digest {}", folder.display(), sources.digest));
            &*sources.digest.clone().leak()
        });
        Ok(Self { kernels, ..self }.inexact_if(settings.inexact))
    }

    pub fn inexact_if(self, inexact: bool) -> Self {
        if inexact && !self.inexact {
            note("inexact: these results come from kernels that round otherwise on purpose");
        }
        Self { inexact: self.inexact || inexact, ..self }
    }

    /// Printed with `--json` only.
    pub fn record(self, record: &impl Serialize) {
        if self.json {
            print(self.with_mark(json!(record)));
        }
    }

    /// As [`Self::record`], with the job and the environment that reports need. Returns the line.
    pub fn measured(self, job: &str, device: &Device, fields: &impl Serialize) -> String {
        let mut record = json!({"format": RECORD_FORMAT, "job": job});
        if let (Value::Object(record), Value::Object(fields)) = (&mut record, json!(fields)) {
            record.extend(fields);
        }
        record["environment"] = environment::describe(device);
        self.kernels.inspect(|digest| record["environment"]["kernels"] = json!(digest));
        self.record(&record);
        format!("{}\n", self.with_mark(record))
    }

    fn with_mark(self, mut record: Value) -> Value {
        if let (true, Value::Object(fields)) = (self.inexact, &mut record) {
            fields.insert("inexact".into(), true.into());
        }
        record
    }

    /// Printed without `--json` only.
    pub fn text(self, line: impl Display) {
        if !self.json {
            print(line);
        }
    }

    /// Printed without `--json` only.
    pub fn table(self, rows: impl IntoIterator<Item = Row>) {
        // Making a row may print a record, so all are made in either mode.
        let rows = Vec::from_iter(rows);
        if !self.json {
            render(&rows).inspect(|table| print(table));
        }
    }
}

/// Says where the command runs. `reason` is why `auto` did not choose the GPU.
pub(super) fn announce(backend: Backend, device: &Device, reason: &str) -> Result<()> {
    let on_gpu = backend == Backend::Cuda;
    let place = if on_gpu { device.to_string() } else { backend.to_string() };
    note(format!("backend: {place}{reason}"));
    match device.tensor_core()? {
        Some(TensorCore::Hopper) => {}
        Some(other) => note(format!("tensor core: {other}, whose bits differ from hopper's")),
        None => note(
            "this card's tensor cores round as no known ones do, so its bits differ from the CPU's",
        ),
    }
    Ok(())
}

/// Opens the device of a command that has one process, and says which it is.
pub(super) fn open_device(
    backend: Backend,
    tensor_core: Option<TensorCore>,
) -> Result<(Backend, Device)> {
    let (backend, reason) = backend.resolve()?;
    let device = backend.open(0, tensor_core)?;
    announce(backend, &device, &reason).map(|()| (backend, device))
}

/// `1 step`, `2 steps`.
pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
