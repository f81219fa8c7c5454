//! One process's connection to the rendezvous: messages to and from any rank, and news of failures.

use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::frame::{self, Frame};
use super::rank_env::RankEnv;
use crate::inspect::{Mailbox, lock};
use crate::transport::{Exchange, Transport};
use crate::{Error, Result};

const RETRY_PERIOD: Duration = Duration::from_millis(50);
/// The channel of the command's own messages. Each group of the `tcp` transport has another.
const CONTROL: u32 = 0;

pub(super) struct RendezvousClient {
    pub rank: usize,
    writer: Mutex<TcpStream>,
    mailbox: Mailbox<Vec<u8>>,
    /// Transports to abort when the run fails.
    dependants: Mutex<Vec<Weak<dyn Transport>>>,
    time_limit: Duration,
}

impl RendezvousClient {
    pub fn connect(env: &RankEnv, time_limit: Duration) -> Result<Arc<Self>> {
        let RankEnv { rank, world_size, ref host, port, .. } = *env;
        let attempt = format!("cannot reach rank 0 at {host}:{port} within {time_limit:?}");
        let failed = |error| Error::Transport(format!("{attempt}: {error}"));
        let started = Instant::now();
        let stream = loop {
            let addresses = (host.as_str(), port).to_socket_addrs().map_err(failed)?;
            let attempts = addresses.map(|to| TcpStream::connect_timeout(&to, time_limit));
            let mut error = io::Error::from(ErrorKind::AddrNotAvailable);
            match attempts.filter_map(|attempt| attempt.map_err(|cause| error = cause).ok()).next()
            {
                Some(stream) => break stream,
                // Our own launcher listens before it starts a rank, so it will not start to later.
                None if env.own_launcher && error.kind() == ErrorKind::ConnectionRefused => {
                    return Err(Error::Transport("the launcher has ended the run".into()));
                }
                None if started.elapsed() > time_limit => return Err(failed(error)),
                None => thread::sleep(RETRY_PERIOD),
            }
        };
        frame::set_timeouts(&stream, time_limit).map_err(failed)?;
        let version = env!("CARGO_PKG_VERSION").into();
        Frame::Hello { version, rank, world_size }.write(&stream).map_err(failed)?;

        let writer = Mutex::new(stream.try_clone().map_err(failed)?);
        let (mailbox, dependants) = (Mailbox::new(), Mutex::default());
        let client = Arc::new(Self { rank, writer, mailbox, dependants, time_limit });
        let (listening, beating) = (client.clone(), client.clone());
        thread::Builder::new().spawn(move || listening.listen(&stream)).map_err(failed)?;
        let beat = move || {
            while beating.write(&Frame::Heartbeat).is_ok() {
                thread::sleep(time_limit / 8);
            }
        };
        thread::Builder::new().spawn(beat).map_err(failed)?;
        Ok(client)
    }

    fn listen(&self, stream: &TcpStream) {
        loop {
            match Frame::read(stream) {
                Ok(Frame::Data { peer, channel, bytes }) => {
                    self.mailbox.post((peer, self.rank, channel), bytes)
                }
                Ok(Frame::Goodbye(rank)) => self.mailbox.leave(rank),
                Ok(Frame::Failure(reason)) => self.fail_here(&reason),
                Ok(Frame::Heartbeat | Frame::Hello { .. }) => {}
                Err(error) => {
                    let loss = frame::describe_loss(&error, self.time_limit);
                    return self.fail_here(&format!("rank 0 or the launcher {loss}"));
                }
            }
        }
    }

    fn write(&self, frame: &Frame) -> Result<()> {
        frame.write(&*lock(&self.writer)).or_else(|error| {
            let lost = format!("the connection to the other ranks is lost: {error}");
            self.check().and(Err(Error::Transport(lost)))
        })
    }

    fn fail_here(&self, reason: &str) {
        self.mailbox.fail(reason);
        for transport in lock(&self.dependants).iter().filter_map(Weak::upgrade) {
            transport.abort(reason);
        }
    }

    /// Ends the run on every rank.
    pub fn fail(&self, reason: &str) {
        self.write(&Frame::Failure(reason.into())).ok();
        self.fail_here(reason);
    }

    pub fn check(&self) -> Result<()> {
        self.mailbox.check()
    }

    pub fn abort_on_failure(&self, transport: &Arc<dyn Transport>) -> Result<()> {
        lock(&self.dependants).push(Arc::downgrade(transport));
        self.check()
    }

    /// Says goodbye, and gives the rendezvous time to hear it: closing a socket with frames unread would
    /// reset it, and lose what is still on its way.
    pub fn close(&self) {
        if self.write(&Frame::Goodbye(self.rank)).is_ok() {
            self.mailbox.take((self.rank, self.rank, u32::MAX), self.time_limit).ok();
        }
    }

    pub fn send(&self, peer: usize, bytes: Vec<u8>) -> Result<()> {
        self.write(&Frame::Data { peer, channel: CONTROL, bytes })
    }

    /// Waits with no time limit, since the sender may be running the oracle. The rendezvous still
    /// fails the run if the sender's heartbeats stop.
    pub fn receive(&self, peer: usize) -> Result<Vec<u8>> {
        self.mailbox.take((peer, self.rank, CONTROL), Duration::MAX)
    }

    /// Replaces the members' bytes with those of the first.
    pub fn broadcast(&self, members: Range<usize>, bytes: Vec<u8>) -> Result<Vec<u8>> {
        if self.rank != members.start {
            return self.receive(members.start);
        }
        members.skip(1).try_for_each(|peer| self.send(peer, bytes.clone())).map(|()| bytes)
    }
}

/// The `tcp` transport.
pub(super) struct TcpTransport {
    pub client: Arc<RendezvousClient>,
    pub members: Range<usize>,
}

impl Transport for TcpTransport {
    fn rank(&self) -> usize {
        self.client.rank - self.members.start
    }

    fn world_size(&self) -> usize {
        self.members.len()
    }

    fn all_to_all(&self, exchange: &Exchange) -> Result<()> {
        // A rank is in at most one group of each size, so the size identifies the channel.
        let (client, first, channel) =
            (&self.client, self.members.start, self.members.len() as u32);
        for send in exchange.sends {
            let (peer, bytes) = (first + send.peer, exchange.read(send)?);
            client.write(&Frame::Data { peer, channel, bytes })?;
        }
        exchange.receives.iter().try_for_each(|receive| {
            let address = (first + receive.peer, client.rank, channel);
            exchange.write(receive, &client.mailbox.take(address, client.time_limit)?)
        })
    }
}
