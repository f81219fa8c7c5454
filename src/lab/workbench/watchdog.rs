//! Ends the process if a kernel hangs. A hung kernel cannot be stopped, nor its memory freed.

use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crate::{Error, Result};

/// `work` names each kernel before it starts it. If one then takes longer than `seconds`, the
/// process exits with status 1, that of a failed check.
pub fn with_watchdog(seconds: u32, work: impl FnOnce(&dyn Fn(&str)) -> Result<()>) -> Result<()> {
    let (sender, receiver) = mpsc::channel::<String>();
    let watch = move || {
        let Ok(mut kernel) = receiver.recv() else { return };
        loop {
            match receiver.recv_timeout(Duration::from_secs(seconds.into())) {
                Ok(next) => kernel = next,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        let message =
            format!("kernel {kernel} has not finished in {seconds} s, and counts as hung");
        writeln!(std::io::stderr(), "error: {message}").ok();
        std::process::exit(1);
    };
    let watcher = std::thread::Builder::new().spawn(watch);
    watcher.map_err(|error| Error::driver("starting a thread", error))?;
    work(&|kernel| _ = sender.send(kernel.into()))
}
