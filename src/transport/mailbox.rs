//! Ordered queues between ranks, where every wait ends: with a letter, or with who is to blame.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::util::lock;
use crate::{Error, Result};

/// The sender, the receiver, and a channel that keeps unrelated traffic apart.
pub(crate) type Address = (usize, usize, u32);

pub(crate) struct Mailbox<T> {
    state: Mutex<State<T>>,
}

struct State<T> {
    /// None is empty.
    queues: HashMap<Address, VecDeque<T>>,
    /// One for each address that is being waited on, so that a letter wakes only its receiver.
    wakers: HashMap<Address, Arc<Condvar>>,
    waiting_for: HashMap<usize, usize>,
    gone: HashSet<usize>,
    failure: Option<String>,
}

impl<T> State<T> {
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
        let (queues, wakers, waiting_for, gone) = Default::default();
        Self { state: Mutex::new(State { queues, wakers, waiting_for, gone, failure: None }) }
    }

    pub fn post(&self, address: Address, letter: T) {
        let mut state = lock(&self.state);
        state.queues.entry(address).or_default().push_back(letter);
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
            let is_empty = !state.queues.contains_key(&address);
            is_empty && state.failure.is_none() && !state.gone.contains(&from)
        };
        if in_vain(&mut state) {
            state.waiting_for.insert(to, from);
            let waker = state.wakers.entry(address).or_default().clone();
            let waited = waker.wait_timeout_while(state, time_limit, in_vain);
            (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            state.waiting_for.remove(&to);
            state.wakers.remove(&address);
        }
        if let Entry::Occupied(mut queue) = state.queues.entry(address)
            && let Some(letter) = queue.get_mut().pop_front()
        {
            if queue.get().is_empty() {
                queue.remove();
            }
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
