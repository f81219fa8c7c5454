//! Ordered queues between ranks, where every wait ends: with a letter, or with who is to blame.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::util::lock;
use crate::{Error, Result};

/// The sender, the receiver, and a channel that keeps unrelated traffic apart.
pub(crate) type Address = (usize, usize, u32);

pub(crate) struct Mailbox<T> {
    state: Mutex<State<T>>,
}

/// A letter's receiver, sender, channel and number. A thousand ranks post a million letters at once,
/// and this order keeps each receiver's together in memory.
type Key = (u32, u32, u32, u64);

fn key((from, to, channel): Address, number: u64) -> Key {
    (to as u32, from as u32, channel, number)
}

struct State<T> {
    letters: BTreeMap<Key, T>,
    /// How many letters there have been.
    posted: u64,
    /// One for each address that is being waited on, so that a letter wakes only its receiver.
    wakers: BTreeMap<Address, Arc<Condvar>>,
    waiting_for: HashMap<usize, usize>,
    gone: HashSet<usize>,
    failure: Option<String>,
}

impl<T> State<T> {
    fn oldest(&self, address: Address) -> Option<Key> {
        let (&next, _) = self.letters.range(key(address, 0)..).next()?;
        (next <= key(address, u64::MAX)).then_some(next)
    }

    /// Returns the first reason that was given.
    fn fail(&mut self, reason: &str) -> String {
        if self.failure.is_none() {
            self.wakers.values().for_each(|waker| waker.notify_all());
        }
        self.failure.get_or_insert_with(|| reason.into()).clone()
    }
}

impl<T> Mailbox<T> {
    pub fn new() -> Self {
        let (letters, posted, wakers, waiting_for, gone, failure) = Default::default();
        Self { state: Mutex::new(State { letters, posted, wakers, waiting_for, gone, failure }) }
    }

    pub fn post(&self, address: Address, letter: T) {
        let mut state = lock(&self.state);
        state.posted += 1;
        let key = key(address, state.posted);
        state.letters.insert(key, letter);
        let waker = state.wakers.get(&address).cloned();
        drop(state);
        waker.inspect(|waker| waker.notify_all());
    }

    /// Says that a rank will post nothing more.
    pub fn leave(&self, rank: usize) {
        let mut state = lock(&self.state);
        state.gone.insert(rank);
        let waiting = state.wakers.iter().filter(|((from, ..), _)| *from == rank);
        waiting.for_each(|(_, waker)| waker.notify_all());
    }

    /// Ends every wait, now and later. The first reason is the one that is kept.
    pub fn fail(&self, reason: &str) {
        lock(&self.state).fail(reason);
    }

    pub fn check(&self) -> Result<()> {
        lock(&self.state).failure.clone().map_or(Ok(()), |reason| Err(Error::Transport(reason)))
    }

    /// The next letter. One that was posted before a failure is still delivered. Only one thread at a
    /// time may wait on an address.
    pub fn take(&self, address: Address, time_limit: Duration) -> Result<T> {
        let (from, to, _) = address;
        let mut state = lock(&self.state);
        let in_vain = |state: &mut State<T>| {
            let is_empty = state.oldest(address).is_none();
            is_empty && state.failure.is_none() && !state.gone.contains(&from)
        };
        let mut oldest = state.oldest(address);
        if oldest.is_none() {
            state.waiting_for.insert(to, from);
            let waker = state.wakers.entry(address).or_default().clone();
            let waited = waker.wait_timeout_while(state, time_limit, in_vain);
            (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            state.waiting_for.remove(&to);
            state.wakers.remove(&address);
            oldest = state.oldest(address);
        }
        if let Some(letter) = oldest.and_then(|key| state.letters.remove(&key)) {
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
        Err(Error::Transport(state.fail(&reason)))
    }
}
