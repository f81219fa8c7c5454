//! Shows that long work goes on: with a bar on a terminal, and with a line now and then in a log.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use super::output::{BARS, note};
use crate::lab::bench::oracle_rate;

const TICK: Duration = Duration::from_millis(200);
/// A log gets its first line after this long, and each later one after twice the last wait.
const FIRST_LINE: Duration = Duration::from_secs(2);
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// Less work than this is over before a forecast has been read.
const BRIEF_FLOPS: f64 = 1e10;

/// It is shown until it is dropped.
pub(super) struct Progress {
    pub bar: ProgressBar,
    /// Dropping the sender ends the thread.
    ticker: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Progress {
    /// For work that comes in `total` parts, such as steps.
    pub fn counting(parts: &'static str, total: usize) -> Self {
        Self::show(
            ProgressBar::new(total as u64).with_prefix(parts),
            "{bar:30} {pos}/{len} {prefix} {elapsed} {msg}",
        )
    }

    /// For work that has no parts to count.
    pub fn doing(what: impl ToString) -> Self {
        Self::show(
            ProgressBar::no_length().with_message(what.to_string()),
            "{spinner} {msg} {elapsed}",
        )
    }

    /// For a process that leaves the showing to another.
    pub fn hidden() -> Self {
        Self { bar: ProgressBar::hidden(), ticker: None }
    }

    fn show(bar: ProgressBar, template: &str) -> Self {
        let style = ProgressStyle::with_template(template);
        let bar = BARS.add(bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar())));
        let ((stop, stopped), shown) = (mpsc::channel(), bar.clone());
        let tick = move || {
            let mut wait = if shown.is_hidden() { FIRST_LINE } else { TICK };
            while stopped.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
                shown.tick();
                if shown.is_hidden() {
                    note(line(&shown));
                    wait = LONGEST_SILENCE.min(2 * wait);
                }
            }
        };
        let ticker = thread::Builder::new().spawn(tick).ok().map(|thread| (stop, thread));
        Self { bar, ticker }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.ticker.take() {
            drop(stop);
            thread.join().ok();
        }
        self.bar.finish_and_clear();
    }
}

fn line(bar: &ProgressBar) -> String {
    let done =
        bar.length().map(|total| format!("{} of {total} {} done", bar.position(), bar.prefix()));
    let parts =
        Vec::from_iter(done.into_iter().chain(Some(bar.message()).filter(|it| !it.is_empty())));
    format!("progress after {} s: {}", bar.elapsed().as_secs(), parts.join(", now "))
}

/// Says how long this machine's CPU will take over products of so many floating-point operations.
pub(super) fn forecast_on_cpu(flops: f64) {
    if flops > BRIEF_FLOPS {
        let seconds = flops / (2.0 * oracle_rate::quick_rate());
        note(format!("forecast: about {} for the products on this CPU", roughly(seconds)));
    }
}

pub(super) fn roughly(seconds: f64) -> HumanDuration {
    const CENTURY: f64 = 3.2e9;
    HumanDuration(Duration::from_secs_f64(seconds.clamp(1.0, CENTURY)))
}
