//! The simulated transport.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use orthostep::transport::{Exchange, Message, Transport};
use orthostep::{Error, Result};

use super::scenario::{Action, Link, Site};
use super::world::{Attempt, INJECTED, Plant, TIME_LIMIT, World};

/// A message, with the attempt in which it was sent.
type Letter = (Attempt, Vec<u8>);

/// What the ranks of one group share.
#[derive(Default)]
struct Wires {
    /// By sender and receiver.
    queues: HashMap<(usize, usize), VecDeque<Letter>>,
    /// The ranks whose end has failed for good.
    closed: HashSet<usize>,
}

/// One rank's end. Here ranks are numbered as in the job, and not as in the group.
struct SimulatedTransport {
    world: Arc<World>,
    wires: Arc<Mutex<Wires>>,
    members: Range<usize>,
    rank: usize,
    link: Link,
}

/// A transport for each of the members.
pub fn connect(world: &Arc<World>, members: Range<usize>, link: Link) -> Vec<Arc<dyn Transport>> {
    let wires: Arc<Mutex<Wires>> = Arc::default();
    let end = |rank| {
        let (world, wires, members) = (world.clone(), wires.clone(), members.clone());
        Arc::new(SimulatedTransport { world, wires, members, rank, link }) as _
    };
    members.clone().map(end).collect()
}

impl SimulatedTransport {
    fn wires(&self) -> MutexGuard<'_, Wires> {
        self.wires.lock().unwrap()
    }

    /// A fault can strike before the exchange, and after it, when others may have finished theirs.
    fn exchange(&self, exchange: &Exchange) -> Result<()> {
        let enter = || match self.world.enter(self.rank, Site::Exchange) {
            true => Ok(()),
            false => Err(Error::Transport(INJECTED.into())),
        };
        enter()?;
        exchange.sends.iter().try_for_each(|send| self.send(exchange, send))?;
        let deadline = self.world.clock.now() + TIME_LIMIT;
        for receive in exchange.receives {
            exchange.write(receive, &self.receive(self.members.start + receive.peer, deadline)?)?;
        }
        enter()
    }

    fn send(&self, exchange: &Exchange, send: &Message) -> Result<()> {
        let (peer, mut bytes) = (self.members.start + send.peer, exchange.read(send)?);
        // Records by which ranks agree have at most 32 bytes, so a longer message is a step's data.
        match self.world.plant.filter(|_| self.world.action(self.rank) == Action::Step) {
            Some(Plant::FlippedBit) if bytes.len() > 32 => bytes[1] ^= 0x80,
            Some(Plant::DroppedMessage) => return Ok(()),
            _ => {}
        }
        let attempt = self.world.state().attempts[self.rank];
        self.wires().queues.entry((self.rank, peer)).or_default().push_back((attempt, bytes));
        self.world.clock.wake(peer, self.rank);
        Ok(())
    }

    fn receive(&self, peer: usize, deadline: u64) -> Result<Vec<u8>> {
        let Self { world, rank, link, .. } = self;
        loop {
            // What a rank had sent, but was not yet received, goes down with it.
            let is_gone = world.state().lost[peer] || self.wires().closed.contains(&peer);
            if is_gone && *link == Link::Blocking {
                return Err(Error::Transport(format!("rank {peer} has closed its connection")));
            }
            let next = self.wires().queues.get_mut(&(peer, *rank)).and_then(VecDeque::pop_front);
            if let Some((sent_in, bytes)) = next.filter(|_| !is_gone) {
                let is_misplaced = sent_in != world.state().attempts[*rank];
                if is_misplaced && !world.state().lost[*rank] {
                    world.violate(*rank, &format!("it took rank {peer}'s message of {sent_in:?}"));
                }
                return Ok(bytes);
            }
            if world.clock.now() >= deadline {
                let state = world.state();
                let has_cause = state.severed || state.frozen > 0;
                drop(state);
                if !has_cause {
                    world.violate(*rank, &format!("deadlock: it waits in vain for rank {peer}"));
                }
                return Err(Error::Transport(format!("rank {peer} has stalled")));
            }
            world.clock.wait(*rank, deadline, Some(peer));
        }
    }

    fn check_open(&self) -> Result<()> {
        match self.wires().closed.contains(&self.rank) {
            true => Err(Error::Transport("the transport has failed".into())),
            false => Ok(()),
        }
    }

    fn close(&self) {
        if self.link != Link::Bare {
            self.wires().closed.insert(self.rank);
        }
        self.world.sever(self.rank);
    }
}

impl Transport for SimulatedTransport {
    fn rank(&self) -> usize {
        self.rank - self.members.start
    }

    fn world_size(&self) -> usize {
        self.members.len()
    }

    fn all_to_all(&self, exchange: &Exchange) -> Result<()> {
        self.check_open()?;
        let result = self.exchange(exchange).inspect_err(|_| self.close());
        if self.link == Link::Queued { Ok(()) } else { result }
    }

    fn check(&self) -> Result<()> {
        if self.link == Link::Queued { self.check_open() } else { Ok(()) }
    }

    fn abort(&self, reason: &str) {
        let state = self.world.state();
        let attempt = state.attempts[self.rank];
        let has_cause = state.severed || state.failures.contains(&(attempt, Site::Allocate));
        drop(state);
        if !has_cause {
            self.world.violate(self.rank, &format!("it gave up for no reason: {reason}"));
        }
        self.close();
    }
}
