//! What travels between a rank and the rendezvous.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    pub fn write(&self, mut stream: impl Write) -> io::Result<()> {
        let body = postcard::to_stdvec(self).map_err(io::Error::other)?;
        stream.write_all(&[MAGIC, (body.len() as u64).to_le_bytes()].concat())?;
        stream.write_all(&body)
    }

    /// A frame that is cut short gives `UnexpectedEof`. Memory is taken only as its bytes arrive.
    pub fn read(mut stream: impl Read) -> io::Result<Self> {
        let mut header = [[0; 8]; 2];
        stream.read_exact(header.as_flattened_mut())?;
        if header[0] != MAGIC {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let (len, mut body) = (u64::from_le_bytes(header[1]), Vec::new());
        if (stream.take(len).read_to_end(&mut body)? as u64) < len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        match postcard::take_from_bytes(&body) {
            Ok((frame, [])) => Ok(frame),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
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
        io::ErrorKind::InvalidData => "has sent something that is not a frame".into(),
        _ => "has exited".into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn frames() -> impl Strategy<Value = Frame> {
        prop_oneof![
            any::<(String, usize, usize)>().prop_map(|(version, rank, world_size)| Frame::Hello {
                version,
                rank,
                world_size
            }),
            Just(Frame::Heartbeat),
            any::<(usize, u32, Vec<u8>)>().prop_map(|(peer, channel, bytes)| Frame::Data {
                peer,
                channel,
                bytes
            }),
            any::<String>().prop_map(Frame::Failure),
            any::<usize>().prop_map(Frame::Goodbye),
        ]
    }

    fn written(frame: &Frame) -> Vec<u8> {
        let mut bytes = Vec::new();
        frame.write(&mut bytes).unwrap();
        bytes
    }

    fn framed(len: u64, body: &[u8]) -> Vec<u8> {
        [&MAGIC, &len.to_le_bytes(), body].concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

        #[test]
        fn fuzz_a_frame_is_read_whole_or_not_at_all(frame in frames(), cut: Index) {
            let bytes = written(&frame);
            prop_assert_eq!(Frame::read(&bytes[..]).unwrap(), frame);
            let error = Frame::read(&bytes[..cut.index(bytes.len())]).unwrap_err();
            prop_assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
        }

        #[test]
        fn fuzz_a_frame_takes_the_bytes_that_its_header_says(
            len in prop_oneof![0..12u64, any::<u64>()],
            body in vec(prop_oneof![0..6u8, any::<u8>()], 0..12),
        ) {
            let bytes = framed(len, &body);
            let mut rest = &bytes[..];
            if let Ok(frame) = Frame::read(&mut rest) {
                prop_assert_eq!((body.len() - rest.len()) as u64, len);
                prop_assert_eq!(Frame::read(&written(&frame)[..]).unwrap(), frame);
            }
        }
    }

    #[test]
    fn a_greeting_in_a_frame_of_another_length_is_not_one() {
        let hello = written(&Frame::Hello { version: "1".into(), rank: 0, world_size: 2 });
        let (body, kind) =
            (&hello[16..], |bytes: Vec<u8>| Frame::read(&bytes[..]).unwrap_err().kind());
        assert_eq!(kind(framed(u64::MAX, body)), io::ErrorKind::UnexpectedEof);
        let padded = [body, &[0]].concat();
        assert_eq!(kind(framed(padded.len() as u64, &padded)), io::ErrorKind::InvalidData);
    }
}
