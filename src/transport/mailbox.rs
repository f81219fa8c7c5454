//! Ordered queues between ranks, where every wait ends: with a letter, or with who is to blame.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::util::lock;
use crate::{Error, Result};

/// The sender, the receiver, and a channel that keeps unrelated traffic apart.
pub(crate) type Address = (usize, usize, u32);

pub(crate) struct Mailbox<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    queues: HashMap<Address, VecDeque<T>>,
    waiting_for: HashMap<usize, usize>,
    gone: HashSet<usize>,
    failure: Option<String>,
}

impl<T> Mailbox<T> {
    pub fn new() -> Self {
        let (queues, waiting_for, gone) = Default::default();
        let state = State { queues, waiting_for, gone, failure: None };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    fn change(&self, change: impl FnOnce(&mut State<T>)) {
        change(&mut lock(&self.state));
        self.changed.notify_all();
    }

    pub fn post(&self, address: Address, letter: T) {
        self.change(|state| state.queues.entry(address).or_default().push_back(letter));
    }

    /// Says that a rank will post nothing more.
    pub fn leave(&self, rank: usize) {
        self.change(|state| _ = state.gone.insert(rank));
    }

    /// Ends every wait, now and later. The first reason is the one that is kept.
    pub fn fail(&self, reason: &str) {
        self.change(|state| _ = state.failure.get_or_insert_with(|| reason.into()));
    }

    pub fn check(&self) -> Result<()> {
        lock(&self.state).failure.clone().map_or(Ok(()), |reason| Err(Error::Transport(reason)))
    }

    /// The next letter. One that was posted before a failure is still delivered.
    pub fn take(&self, address: Address, time_limit: Duration) -> Result<T> {
        let (from, to, _) = address;
        let mut state = lock(&self.state);
        state.waiting_for.insert(to, from);
        let in_vain = |state: &mut State<T>| {
            let empty = state.queues.get(&address).is_none_or(VecDeque::is_empty);
            empty && state.failure.is_none() && !state.gone.contains(&from)
        };
        let waited = self.changed.wait_timeout_while(state, time_limit, in_vain);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.waiting_for.remove(&to);
        if let Some(letter) = state.queues.get_mut(&address).and_then(VecDeque::pop_front) {
            return Ok(letter);
        }

        // A rank that is itself waiting is not the cause.
        let chain = std::iter::successors(Some(from), |rank| state.waiting_for.get(rank).copied());
        let cause = chain.take(state.waiting_for.len() + 1).last().unwrap_or(from);
        let reason = if state.gone.contains(&cause) {
            format!("rank {cause} has exited")
        } else {
            format!(
                "rank {cause} has stalled, or needs more than the time limit: rank {to} waited {time_limit:?} for it"
            )
        };
        let reason = state.failure.get_or_insert(reason).clone();
        self.changed.notify_all();
        Err(Error::Transport(reason))
    }
}
