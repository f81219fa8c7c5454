//! All that lies outside the optimizer during one job. Each call to it goes through [`World::enter`],
//! which is where faults strike and where another rank may get to run.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard};

use orthostep::{Allocator, Device, Error, Memory, Result};

use super::clock::Clock;
use super::disk::Disk;
use super::random::Random;
use super::scenario::{Action, Fault, Job, Kind, Phase, Site};

/// In the clock's units.
pub const TIME_LIMIT: u64 = 1000;
/// In the message of every call that was made to fail.
pub const INJECTED: &str = "a simulated fault";

/// A fault that no code could survive or see, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plant {
    FlippedBit,
    DroppedMessage,
    IgnoredSync,
    Panic,
}

/// One try at one action of the script.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attempt {
    pub action: usize,
    pub retry: usize,
}

pub struct World {
    pub clock: Clock,
    pub disk: Arc<Mutex<Disk>>,
    pub plant: Option<Plant>,
    script: Vec<Action>,
    state: Mutex<State>,
}

pub struct State {
    /// Where each rank is.
    pub attempts: Vec<Attempt>,
    pub lost: Vec<bool>,
    /// How many ranks are frozen now.
    pub frozen: usize,
    /// Whether the ranks have been cut off from each other, so that the job cannot go on.
    pub severed: bool,
    /// The attempts in which a call was made to fail, and where.
    pub failures: HashSet<(Attempt, Site)>,
    pub strikes: Vec<(Kind, Phase)>,
    /// Every call so far, with its rank and its time.
    pub trace: Vec<(usize, Site, u64)>,
    /// The first thing that went other than it should.
    pub violation: Option<String>,
    faults: Vec<Fault>,
    random: Random,
}

impl World {
    pub fn new(job: &Job, disk: &Arc<Mutex<Disk>>, plant: Option<Plant>) -> Self {
        let (ranks, mut random) = (job.layout.world_size(), Random(job.seed));
        let clock = Clock::new(ranks, random.next());
        let state = State {
            attempts: vec![Attempt::default(); ranks],
            lost: vec![false; ranks],
            frozen: 0,
            severed: false,
            failures: HashSet::new(),
            strikes: Vec::new(),
            trace: Vec::new(),
            violation: None,
            faults: job.faults.clone(),
            random,
        };
        let (disk, script) = (disk.clone(), job.script.clone());
        Self { clock, disk, plant, script, state: Mutex::new(state) }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn action(&self, rank: usize) -> Action {
        self.script[self.state().attempts[rank].action]
    }

    pub fn violate(&self, rank: usize, what: &str) {
        let (action, mut state) = (self.action(rank), self.state());
        let place = format!("rank {rank}, {action:?}, {:?}", state.attempts[rank]);
        state.violation.get_or_insert(format!("{place}: {what}"));
    }

    /// Begins a call, and says whether it is to succeed. None of a lost rank's does.
    pub fn enter(&self, rank: usize, site: Site) -> bool {
        if self.state().random.one_in(8) {
            self.pause(rank, 0);
        }
        if self.state().lost[rank] {
            return false;
        }
        match self.strike(rank, site) {
            None => {}
            Some(Kind::Lost) => self.kill(rank),
            Some(Kind::Frozen) => {
                self.state().frozen += 1;
                self.pause(rank, 10 * TIME_LIMIT);
                self.state().frozen -= 1;
            }
            Some(Kind::Slow) => self.pause(rank, TIME_LIMIT / 30),
            Some(Kind::PowerCut) => {
                let ranks = self.state().lost.len();
                (0..ranks).for_each(|rank| self.kill(rank));
                self.disk.lock().unwrap().cut_power(&mut self.state().random);
            }
            Some(Kind::Failed(site)) => {
                let state = &mut *self.state();
                state.failures.insert((state.attempts[rank], site));
                return false;
            }
        }
        !self.state().lost[rank]
    }

    fn strike(&self, rank: usize, site: Site) -> Option<Kind> {
        let (now, state) = (self.clock.now(), &mut *self.state());
        state.trace.push((rank, site, now));
        let here = (state.attempts[rank].action, rank, site);
        let mut faults = state.faults.iter_mut().filter(|it| (it.action, it.rank, it.site) == here);
        let fault = faults.find(|fault| fault.times > 0)?;
        if fault.after > 0 {
            fault.after -= 1;
            return None;
        }
        fault.times -= 1;
        state.strikes.push((fault.kind, self.script[fault.action].phase()));
        Some(fault.kind)
    }

    fn pause(&self, rank: usize, time: u64) {
        self.clock.wait(rank, self.clock.now() + time, None);
    }

    fn kill(&self, rank: usize) {
        self.state().lost[rank] = true;
        self.sever(rank);
    }

    /// Says that the others may never hear from this rank again, and wakes those that wait for it.
    pub fn sever(&self, rank: usize) {
        let mut state = self.state();
        state.severed = true;
        (0..state.lost.len()).for_each(|other| self.clock.wake(other, rank));
    }
}

/// One rank's allocator.
pub struct SimulatedMemory {
    pub world: Arc<World>,
    pub rank: usize,
}

impl SimulatedMemory {
    fn admit(&self, bytes: usize) -> Result<()> {
        if self.world.enter(self.rank, Site::Allocate) {
            return Ok(());
        }
        assert!(self.world.plant != Some(Plant::Panic), "planted");
        Err(Error::OutOfMemory { place: "device".into(), bytes, detail: format!(": {INJECTED}") })
    }
}

impl Allocator for SimulatedMemory {
    fn allocate(&self, device: &Device, bytes: usize) -> Result<Memory> {
        self.admit(bytes).and_then(|()| device.allocate(bytes))
    }

    fn allocate_pinned(&self, device: &Device, bytes: usize) -> Result<Memory> {
        self.admit(bytes).and_then(|()| device.allocate_pinned(bytes))
    }
}
