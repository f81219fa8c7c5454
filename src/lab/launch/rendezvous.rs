//! The meeting point of a run's processes. It forwards their frames, and tells them all when one
//! exits or stops responding, which NCCL cannot. NCCL's unique id is shared through it.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use itertools::Itertools;

use super::frame::{self, Frame};
use super::lobby::Lobby;
use crate::{Error, Result};

const POLL_PERIOD: Duration = Duration::from_millis(5);

pub(super) struct Rendezvous {
    pub port: u16,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    /// Each rank has a queue and a writing thread, so one that has stalled holds up no other.
    outboxes: Vec<Sender<Frame>>,
    failure: OnceLock<String>,
    time_limit: Duration,
}

impl Rendezvous {
    pub fn start(host: &str, port: u16, world_size: usize, time_limit: Duration) -> Result<Self> {
        let (at, remedy) = (format!("{host}:{port}"), "set ORTHOSTEP_PORT to a free port");
        let failed = |error| Error::Transport(format!("cannot listen on {at}: {error}; {remedy}"));
        let listener = TcpListener::bind((host, port)).map_err(failed)?;
        let port = listener.local_addr().map_err(failed)?.port();
        let lobby = Lobby::new(listener).map_err(failed)?;
        let (outboxes, queues): (_, Vec<_>) = (0..world_size).map(|_| mpsc::channel()).unzip();
        let shared = Arc::new(Shared { outboxes, failure: OnceLock::new(), time_limit });
        let served = shared.clone();
        let thread =
            thread::Builder::new().spawn(move || served.serve(lobby, queues)).map_err(failed)?;
        Ok(Self { port, shared, thread: Some(thread) })
    }

    pub fn fail(&self, reason: &str) {
        self.shared.fail(reason);
    }

    pub fn failure(&self) -> Option<String> {
        self.shared.failure.get().cloned()
    }
}

impl Drop for Rendezvous {
    /// Waits until every rank has left or been lost.
    fn drop(&mut self) {
        self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn broadcast(&self, frame: &Frame) {
        self.outboxes.iter().for_each(|outbox| _ = outbox.send(frame.clone()));
    }

    fn fail(&self, reason: &str) {
        if self.failure.set(reason.into()).is_ok() {
            self.broadcast(&Frame::Failure(reason.into()));
        }
    }

    fn serve(&self, mut lobby: Lobby, queues: Vec<Receiver<Frame>>) {
        let started = Instant::now();
        let mut absent: Vec<Option<Receiver<Frame>>> = queues.into_iter().map(Some).collect();
        thread::scope(|scope| {
            while absent.iter().any(Option::is_some) && self.failure.get().is_none() {
                if started.elapsed() > self.time_limit {
                    let ranks = absent.iter().positions(Option::is_some).join(", ");
                    self.fail(&format!(
                        "ranks [{ranks}] did not join within {:?}",
                        self.time_limit
                    ));
                }
                if !lobby.accept() {
                    thread::sleep(POLL_PERIOD);
                }
                for (stream, greeting) in lobby.greeted() {
                    let Some((rank, queue)) = self.admit(&stream, greeting, &mut absent) else {
                        continue;
                    };
                    let relay = thread::Builder::new()
                        .spawn_scoped(scope, move || self.relay(rank, &stream, queue));
                    relay.map(drop).unwrap_or_else(|error| {
                        self.fail(&format!("the rendezvous cannot start a thread: {error}"))
                    });
                }
            }
            drop(lobby);
        });
    }

    /// A connection that is not a rank's is ignored. A rank with the wrong version, world size or
    /// number fails the run.
    fn admit(
        &self,
        stream: &TcpStream,
        greeting: Frame,
        absent: &mut [Option<Receiver<Frame>>],
    ) -> Option<(usize, Receiver<Frame>)> {
        let Frame::Hello { version, rank, world_size } = greeting else { return None };
        let (own_version, own_size) = (env!("CARGO_PKG_VERSION"), absent.len());
        let reason = match absent.get_mut(rank).and_then(Option::take) {
            _ if version != own_version => {
                format!("rank {rank} runs version {version}, not {own_version}")
            }
            _ if world_size != own_size => {
                format!("rank {rank} counts {world_size} ranks, not {own_size}")
            }
            None => format!("two processes are rank {rank}"),
            Some(queue) => return Some((rank, queue)),
        };
        Frame::Failure(reason.clone()).write(stream).ok();
        self.fail(&reason);
        None
    }

    /// Forwards one rank's frames until it leaves or is lost.
    fn relay(&self, rank: usize, stream: &TcpStream, queue: Receiver<Frame>) {
        // Shorter than the time limit, so that ranks learn who stalled before their own waits run out.
        let silence = self.time_limit * 3 / 4;
        frame::set_timeouts(stream, silence).ok();
        thread::scope(|scope| {
            let is_last = move |frame: &Frame| matches!(*frame, Frame::Goodbye(who) if who == rank);
            let frames = queue.into_iter().take_while(move |frame| !is_last(frame));
            let write = move || frames.into_iter().try_for_each(|frame| frame.write(stream));
            if let Err(error) = thread::Builder::new().spawn_scoped(scope, write) {
                self.fail(&format!("the rendezvous cannot start a thread: {error}"));
            }
            loop {
                match Frame::read(stream) {
                    Ok(Frame::Data { peer, channel, bytes }) => {
                        let frame = Frame::Data { peer: rank, channel, bytes };
                        self.outboxes.get(peer).map(|outbox| outbox.send(frame));
                    }
                    Ok(Frame::Heartbeat | Frame::Hello { .. }) => {
                        _ = self.outboxes[rank].send(Frame::Heartbeat)
                    }
                    Ok(Frame::Failure(reason)) => self.fail(&reason),
                    Ok(Frame::Goodbye(_)) => break,
                    Err(error) => {
                        let loss = frame::describe_loss(&error, silence);
                        break self.fail(&format!("rank {rank} {loss}"));
                    }
                }
            }
            self.broadcast(&Frame::Goodbye(rank));
        });
        stream.shutdown(Shutdown::Both).ok();
    }
}
