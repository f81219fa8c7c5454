//! Simulated time. Ranks are threads, but only one runs at once, and the seed picks the next. When all
//! are waiting, time jumps to the end of the first wait, so nothing ever really waits.

use std::sync::{Condvar, Mutex, MutexGuard};

use super::random::Random;

pub struct Clock {
    state: Mutex<State>,
    /// One for each rank, to tell it that its turn has come.
    turns: Vec<Condvar>,
}

struct State {
    now: u64,
    running: usize,
    /// When each rank can run again. `None` once it has ended.
    due: Vec<Option<u64>>,
    /// The rank, if any, that can end each rank's wait early.
    awaited: Vec<Option<usize>>,
    random: Random,
}

impl Clock {
    pub fn new(ranks: usize, seed: u64) -> Self {
        let (due, awaited) = (vec![Some(0); ranks], vec![None; ranks]);
        let state = State { now: 0, running: 0, due, awaited, random: Random(seed) };
        Self { state: Mutex::new(state), turns: (0..ranks).map(|_| Condvar::new()).collect() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn now(&self) -> u64 {
        self.state().now
    }

    /// Returns when it is this rank's turn.
    pub fn enter(&self, rank: usize) {
        drop(self.turns[rank].wait_while(self.state(), |state| state.running != rank));
    }

    pub fn leave(&self, rank: usize) {
        self.hand_over(rank, None, None);
    }

    /// Lets the other ranks run until this time, or until `awaited` has news for this one.
    pub fn wait(&self, rank: usize, until: u64, awaited: Option<usize>) {
        self.hand_over(rank, Some(until), awaited);
        self.enter(rank);
    }

    /// Ends the wait of `rank` if it is for `sender`.
    pub fn wake(&self, rank: usize, sender: usize) {
        let mut state = self.state();
        if state.awaited[rank].take_if(|awaited| *awaited == sender).is_some() {
            state.due[rank] = Some(state.now);
        }
    }

    fn hand_over(&self, rank: usize, due: Option<u64>, awaited: Option<usize>) {
        let mut state = self.state();
        (state.due[rank], state.awaited[rank]) = (due, awaited);
        let Some(&first) = state.due.iter().flatten().min() else { return };
        let ready = (0..state.due.len()).filter(|&rank| state.due[rank] == Some(first));
        let ready: Vec<usize> = ready.collect();
        let next = state.random.pick(&ready);
        (state.now, state.running) = (first, next);
        drop(state);
        self.turns[next].notify_one();
    }
}
