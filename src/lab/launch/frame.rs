//! What travels between a rank and the rendezvous.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Frame {
    /// A rank's first frame.
    Hello { version: String, rank: usize, world_size: usize },
    /// Shows that the sender's process is running. The rendezvous answers with one.
    Heartbeat,
    /// To the rendezvous, `peer` is the receiver. From it, the sender.
    Data {
        peer: usize,
        channel: u32,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// The run is over for everyone, for this reason.
    Failure(String),
    /// A rank has finished in good order.
    Goodbye(usize),
}

/// Starts every frame, so that unrelated connections are recognised.
const MAGIC: [u8; 8] = *b"orthostp";

impl Frame {
    pub fn write(&self, mut stream: &TcpStream) -> io::Result<()> {
        let body = postcard::to_stdvec(self).map_err(io::Error::other)?;
        stream.write_all(&[MAGIC, (body.len() as u64).to_le_bytes()].concat())?;
        stream.write_all(&body)
    }

    pub fn read(mut stream: &TcpStream) -> io::Result<Self> {
        let mut header = [[0; 8]; 2];
        stream.read_exact(header.as_flattened_mut())?;
        if header[0] != MAGIC {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut body = Vec::new();
        stream.take(u64::from_le_bytes(header[1])).read_to_end(&mut body)?;
        postcard::from_bytes(&body).map_err(io::Error::other)
    }
}

/// Makes every read and write give up after this long.
pub(super) fn set_timeouts(stream: &TcpStream, time_limit: Duration) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(time_limit))?;
    stream.set_write_timeout(Some(time_limit))
}

/// Says whether the other end has stalled or exited, from the error that a read gave.
pub(super) fn describe_loss(error: &io::Error, silence: Duration) -> String {
    match error.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
            format!("has stalled: it was silent for {silence:?}")
        }
        _ => "has exited".into(),
    }
}
