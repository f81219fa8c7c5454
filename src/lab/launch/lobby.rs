//! Connections to the rendezvous that have not yet said who they are. None of them is ever waited
//! for, so a port scanner or a health check cannot keep the ranks from joining.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{TcpListener, TcpStream};

use super::frame::Frame;

/// Past this many, the oldest is closed. A rank greets at once, so it is never that one for long.
const MAX_WAITING: usize = 256;
/// A greeting has a version and two numbers.
const MAX_GREETING_BYTES: usize = 256;

pub(super) struct Lobby {
    listener: TcpListener,
    waiting: VecDeque<TcpStream>,
}

impl Lobby {
    pub fn new(listener: TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true).map(|()| Self { listener, waiting: VecDeque::new() })
    }

    /// Takes in one new connection. Returns whether there was one.
    pub fn accept(&mut self) -> bool {
        let Ok((stream, _)) = self.listener.accept() else { return false };
        if self.waiting.len() == MAX_WAITING {
            self.waiting.pop_front();
        }
        self.waiting.extend(stream.set_nonblocking(true).map(|()| stream));
        true
    }

    /// Hands over the connections whose first frame has arrived, and closes those that will have none.
    pub fn greeted(&mut self) -> Vec<(TcpStream, Frame)> {
        let mut greeted = Vec::new();
        for stream in std::mem::take(&mut self.waiting) {
            match first_frame(&stream) {
                Ok(frame) => greeted.push((stream, frame)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.waiting.push_back(stream)
                }
                Err(_) => {}
            }
        }
        greeted
    }
}

/// Takes nothing from the connection until the frame is whole.
fn first_frame(mut stream: &TcpStream) -> io::Result<Frame> {
    let mut bytes = [0; MAX_GREETING_BYTES];
    let arrived = stream.peek(&mut bytes)?;
    let (mut rest, more_may_come) = (&bytes[..arrived], (1..bytes.len()).contains(&arrived));
    let frame = Frame::read(&mut rest).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof if more_may_come => ErrorKind::WouldBlock.into(),
        _ => error,
    })?;
    let used = arrived - rest.len();
    stream.read_exact(&mut bytes[..used]).map(|()| frame)
}
