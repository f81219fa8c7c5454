//! Moves bytes and takes times, in order with a device's other work.

use std::ops::Range;
use std::time::Instant;

use super::driver::Stream;
use super::trace::{Moment, Traced, in_range};
use super::{Device, Memory};
use crate::plan::Queue;
use crate::util::lock;
use crate::{Error, Result};

impl Device {
    /// The address of a range of memory that is on this device, or pinned for it.
    fn locate(&self, memory: &Memory, range: &Range<usize>) -> Result<u64> {
        if !self.is_with(memory.device()) {
            return Err(Error::Plan(format!("{self} cannot reach memory on {}", memory.device())));
        }
        memory.address_of(range)
    }

    /// The stream to go through. If there is none, the host touches the memory itself.
    fn stream_to(&self, memory: &Memory) -> Option<&Stream> {
        self.stream().filter(|_| !memory.is_pinned())
    }

    pub(crate) fn write(&self, memory: &Memory, start: usize, bytes: &[u8]) -> Result<()> {
        let range = start..start + bytes.len();
        match self.stream_to(memory) {
            _ if bytes.is_empty() => Ok(()),
            // SAFETY: `locate` checks the range.
            Some(stream) => unsafe { stream.upload(self.locate(memory, &range)?, bytes) },
            None => memory.with_host_mut(range, |target| target.copy_from_slice(bytes)),
        }
    }

    pub(crate) fn read(&self, memory: &Memory, range: Range<usize>) -> Result<Vec<u8>> {
        let Some(stream) = self.stream_to(memory) else {
            return memory.with_host(range, <[u8]>::to_vec);
        };
        let address = self.locate(memory, &range)?;
        let mut bytes = vec![0; range.len()];
        if !bytes.is_empty() {
            // SAFETY: `locate` checked the range.
            unsafe { stream.download(address, &mut bytes) }?;
        }
        Ok(bytes)
    }

    pub(crate) fn fill(&self, memory: &Memory, byte: u8) -> Result<()> {
        self.fill_range(memory, 0..memory.len(), byte)
    }

    pub(crate) fn fill_range(&self, memory: &Memory, range: Range<usize>, byte: u8) -> Result<()> {
        match self.stream_to(memory) {
            _ if range.is_empty() => Ok(()),
            // SAFETY: `locate` checks the range.
            Some(stream) => unsafe { stream.fill(self.locate(memory, &range)?, range.len(), byte) },
            None => memory.with_host_mut(range, |bytes| bytes.fill(byte)),
        }
    }

    /// Either side may be pinned. The host does not wait, unless both are.
    pub(crate) fn copy(
        &self,
        target: &Memory,
        start: usize,
        source: &Memory,
        range: Range<usize>,
    ) -> Result<()> {
        // Going through a vector holds one lock at a time, so opposite copies cannot deadlock.
        let Some(stream) = self.stream().filter(|_| !range.is_empty()) else {
            return self.write(target, start, &self.read(source, range)?);
        };
        let to = self.locate(target, &(start..start + range.len()))?;
        // SAFETY: `locate` checks both ranges.
        unsafe { stream.copy(to, self.locate(source, &range)?, range.len()) }
    }

    /// Cuts a range into rows, and puts them `stride` bytes apart from `start` on.
    pub(crate) fn spread(
        &self,
        (target, start, stride): (&Memory, usize, usize),
        (source, range): (&Memory, Range<usize>),
        rows: usize,
    ) -> Result<()> {
        let width = range.len() / rows;
        let Some(stream) = self.stream().filter(|_| rows > 1) else {
            return range.step_by(width).enumerate().try_for_each(|(row, from)| {
                self.copy(target, start + row * stride, source, from..from + width)
            });
        };
        let to = self.locate(target, &(start..start + (rows - 1) * stride + width))?;
        // SAFETY: `locate` checks both ranges.
        unsafe { stream.spread((to, stride), self.locate(source, &range)?, width, rows) }
    }
}

impl Device {
    /// When the work given so far is done.
    pub(crate) fn now(&self) -> Result<Moment> {
        let Some(stream) = self.stream() else { return Ok(Moment::Host(Instant::now())) };
        stream.timestamp().map(Moment::Stream)
    }

    /// Issues work on `stream` inside an NVTX range of that name, and notes it if this device has a trace.
    pub(crate) fn traced(
        &self,
        (stream, queue): (&Self, Queue),
        name: &'static str,
        detail: impl FnOnce() -> Option<String>,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(trace) = &self.trace else { return in_range(name, work) };
        let (detail, start) = (detail(), stream.now()?);
        in_range(name, work)?;
        let end = stream.now()?;
        lock(trace).push(Traced { queue, name, detail, start, end });
        Ok(())
    }
}
