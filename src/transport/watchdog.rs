//! A time limit for exchanges that are queued on a stream, where the host does not wait for them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::device::driver::Event;
use crate::util::lock;
use crate::{Device, Error, Result};

const PERIOD: Duration = Duration::from_millis(10);

/// A thread that fails a transport for good, once its work has made no progress for the time limit.
pub struct Watchdog {
    shared: Arc<Shared>,
    thread: Thread,
}

struct Shared {
    failure: OnceLock<Error>,
    work: Mutex<Work>,
    time_limit: Duration,
}

struct Work {
    /// What the host is doing, in calls that may wait for another rank.
    calls: Vec<&'static str>,
    /// The ends of the exchanges that have not finished.
    queued: VecDeque<Event>,
    last_progress: Instant,
    is_closed: bool,
}

impl Work {
    fn oldest(&self) -> Option<&'static str> {
        self.queued.front().map(|_| "an exchange").or(self.calls.first().copied())
    }
}

impl Watchdog {
    /// The thread keeps calling `probe`, which must not block. After any failure it calls `give_up`,
    /// which must end what is waiting. The failure is recorded first, so whoever was waiting sees it.
    pub fn start(
        time_limit: Duration,
        probe: impl Fn() -> Result<()> + Send + 'static,
        give_up: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        let (calls, queued, last_progress) = (Vec::new(), VecDeque::new(), Instant::now());
        let work = Mutex::new(Work { calls, queued, last_progress, is_closed: false });
        let shared = Arc::new(Shared { failure: OnceLock::new(), work, time_limit });
        let watched = shared.clone();
        let watch = move || {
            while !lock(&watched.work).is_closed {
                if let Err(error) = watched.look().and_then(|()| probe()) {
                    watched.failure.get_or_init(|| error);
                    return give_up();
                }
                thread::park_timeout(PERIOD);
            }
        };
        let thread = thread::Builder::new().name("orthostep-watch".into()).spawn(watch);
        let thread = thread.map_err(|error| Error::driver("starting a thread", error))?;
        Ok(Self { shared, thread: thread.thread().clone() })
    }

    /// The first failure, if there has been one.
    pub fn check(&self) -> Result<()> {
        self.shared.check()
    }

    /// Holds `queue`, and then the work that it has put on the device's stream, to the time limit.
    pub fn watch(&self, device: &Device, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        self.during("starting an exchange", || {
            let end = queue().and_then(|()| device.record_event())?;
            lock(&self.shared.work).queued.extend(end);
            Ok(())
        })
    }

    /// Returns the first failure, which may be an earlier one.
    pub(super) fn fail(&self, error: Error) -> Error {
        let first = self.shared.failure.get_or_init(|| error).clone();
        self.thread.unpark();
        first
    }

    pub(super) fn has_queued_work(&self) -> bool {
        !lock(&self.shared.work).queued.is_empty()
    }

    /// Polls until `done` says so, or there is a failure. Outlasting the time limit is one.
    pub(super) fn wait_until(
        &self,
        doing: &'static str,
        mut done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let started = Instant::now();
        self.during(doing, || {
            while !done()? {
                self.check()?;
                match started.elapsed() > PERIOD {
                    true => thread::sleep(PERIOD / 10),
                    false => thread::yield_now(),
                }
            }
            Ok(())
        })
    }

    fn during(&self, doing: &'static str, call: impl FnOnce() -> Result<()>) -> Result<()> {
        self.check()?;
        let mut work = lock(&self.shared.work);
        if work.oldest().is_none() {
            work.last_progress = Instant::now();
        }
        work.calls.push(doing);
        drop(work);
        let result = call();
        lock(&self.shared.work).calls.pop();
        // Giving up makes the call fail in its own words, which do not name the cause.
        self.check().and(result)
    }
}

impl Shared {
    fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn look(&self) -> Result<()> {
        self.check()?;
        let (mut work, limit) = (lock(&self.work), self.time_limit);
        while work.queued.front().map_or(Ok(false), Event::is_done)? {
            work.queued.pop_front();
            work.last_progress = Instant::now();
        }
        let Some(late) = work.oldest().filter(|_| work.last_progress.elapsed() > limit) else {
            return Ok(());
        };
        Err(Error::Transport(format!("a rank has stalled or exited: {late} took over {limit:?}")))
    }
}

impl Drop for Watchdog {
    /// The thread is not joined, since `give_up` may need a lock that the caller holds, such as Python's.
    fn drop(&mut self) {
        let mut work = lock(&self.shared.work);
        work.queued.clear();
        work.is_closed = true;
        self.thread.unpark();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    /// The receiver hears when the watchdog gives up.
    fn start(time_limit: Duration, probed: Result<()>) -> (Watchdog, Receiver<()>) {
        let (sender, given_up) = channel();
        let give_up = move || sender.send(()).unwrap();
        (Watchdog::start(time_limit, move || probed.clone(), give_up).unwrap(), given_up)
    }

    #[test]
    fn a_blocked_call_is_ended_and_the_limit_is_named() {
        let (watchdog, given_up) = start(PERIOD, Ok(()));
        let blocked = || {
            given_up.recv_timeout(LONG).unwrap();
            Err(Error::Transport("aborted".into()))
        };
        let error = watchdog.watch(&Device::cpu(), blocked).unwrap_err();
        assert!(error.to_string().contains("starting an exchange took over 10ms"), "{error}");
        assert_eq!(watchdog.watch(&Device::cpu(), || unreachable!()), Err(error));
    }

    #[test]
    fn time_with_nothing_to_do_does_not_count() {
        let limit = Duration::from_secs(1);
        let (watchdog, given_up) = start(limit, Ok(()));
        assert_eq!(given_up.recv_timeout(limit + PERIOD), Err(RecvTimeoutError::Timeout));
        let started = Instant::now();
        let error = watchdog.wait_until("connecting", || Ok(false)).unwrap_err();
        assert!(started.elapsed() >= limit && error.to_string().contains("connecting"), "{error}");
        given_up.recv_timeout(LONG).unwrap();
    }

    #[test]
    fn the_first_failure_is_kept() {
        let lost = Error::Transport("lost".into());
        let (watchdog, given_up) = start(LONG, Err(lost.clone()));
        given_up.recv_timeout(LONG).unwrap();
        assert_eq!(watchdog.fail(Error::Transport("later".into())), lost);
    }

    #[test]
    fn closing_ends_the_thread_and_aborts_nothing() {
        let (watchdog, given_up) = start(LONG, Ok(()));
        drop(watchdog);
        assert_eq!(given_up.recv_timeout(LONG), Err(RecvTimeoutError::Disconnected));
    }
}
