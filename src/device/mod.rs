//! Where tensors live and work runs: the CPU, or one stream of a GPU.

pub(crate) mod driver;
pub(crate) mod host;
mod library;
mod memory;
mod tensor;
pub(crate) mod trace;
mod transfer;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use driver::{Event, Gpu, Stream};
pub(crate) use library::{Library, Wanted, c_functions};
pub use memory::{Allocator, Memory};
pub use tensor::Tensor;

use crate::plan::Queue;
use crate::{Error, Result};

/// The CPU, or one stream of a GPU. Work given to one `Device` or its clones runs in order.
#[derive(Clone)]
pub struct Device {
    stream: Option<Stream>,
    allocator: Option<Arc<dyn Allocator>>,
    /// Makes the CPU backend run each plan in a legal order picked by this seed, on poisoned scratch.
    pub(crate) order_seed: Option<u64>,
    /// Holds one of a plan's streams back: on a GPU by this time before each operation, and in a
    /// seeded order for as long as is legal.
    pub(crate) lag: Option<(Queue, Duration)>,
    /// Where to note the operations of the plans that it runs.
    pub(crate) trace: Option<trace::Trace>,
}

impl Device {
    /// The CPU backend, which runs the GPU's plans and gives a Hopper GPU's bits.
    pub fn cpu() -> Self {
        Self { stream: None, allocator: None, order_seed: None, lag: None, trace: None }
    }

    /// A new stream on this GPU.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Ok(Self { stream: Some(Stream::new(Gpu::open(ordinal)?, false)?), ..Self::cpu() })
    }

    /// The caller's own `CUstream` on this GPU.
    ///
    /// # Safety
    /// `stream` must be 0, or a stream of the GPU's primary context that outlives the result, its
    /// clones and everything made with them.
    pub unsafe fn cuda_stream(ordinal: usize, stream: usize) -> Result<Self> {
        // SAFETY: the caller vouches for the stream.
        let stream = unsafe { Stream::borrowed(Gpu::open(ordinal)?, stream) };
        Ok(Self { stream: Some(stream), ..Self::cpu() })
    }

    /// Takes state and workspace from this allocator.
    pub fn with_allocator(self, allocator: Arc<dyn Allocator>) -> Self {
        Self { allocator: Some(allocator), ..self }
    }

    /// The `CUstream`, on a GPU.
    pub fn raw_stream(&self) -> Option<usize> {
        self.stream.as_ref().map(|stream| stream.raw() as usize)
    }

    /// Waits for the work given so far.
    pub fn synchronize(&self) -> Result<()> {
        self.stream.as_ref().map_or(Ok(()), Stream::synchronize)
    }

    /// Memory whose contents are not specified.
    pub fn allocate(&self, bytes: usize) -> Result<Memory> {
        let Some(allocator) = &self.allocator else { return Memory::allocate(self, bytes) };
        let memory = allocator.allocate(&Self { allocator: None, ..self.clone() }, bytes)?;
        let aligned = self.stream.is_none() || memory.address().is_multiple_of(memory::ALIGNMENT);
        if memory.len() < bytes || !aligned || !self.reaches(&memory) {
            let reason = format!("it must give {bytes} bytes on {self}, aligned to 256");
            return Err(Error::option("allocator", reason));
        }
        Ok(memory)
    }

    /// Host memory that this device can copy from and to while it computes. Its contents are not
    /// specified. For the CPU it is ordinary memory.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<Memory> {
        let Some(allocator) = &self.allocator else { return Memory::allocate_pinned(self, bytes) };
        let memory = allocator.allocate_pinned(&Self { allocator: None, ..self.clone() }, bytes)?;
        if memory.len() < bytes || !memory.is_pinned() || !self.is_with(memory.device()) {
            let reason = format!("it must give {bytes} pinned bytes for {self}");
            return Err(Error::option("allocator", reason));
        }
        Ok(memory)
    }

    pub(crate) fn stream(&self) -> Option<&Stream> {
        self.stream.as_ref()
    }

    pub(crate) fn gpu(&self) -> Option<&'static Gpu> {
        self.stream.as_ref().map(Stream::gpu)
    }

    /// The same place, with a stream of its own.
    pub(crate) fn fork(&self, urgent: bool) -> Result<Self> {
        Ok(Self {
            stream: self.gpu().map(|gpu| Stream::new(gpu, urgent)).transpose()?,
            ..self.clone()
        })
    }

    /// Marks the work given so far. The CPU has already done it.
    pub(crate) fn mark(&self) -> Result<Option<Event>> {
        self.stream.as_ref().map(Stream::mark).transpose()
    }

    pub(crate) fn wait_for(&self, mark: Option<&Event>) -> Result<()> {
        self.stream.as_ref().zip(mark).map_or(Ok(()), |(stream, event)| stream.wait_for(event))
    }

    /// Whether both are the CPU, or streams of one GPU.
    pub(crate) fn is_with(&self, other: &Self) -> bool {
        self.gpu().map(|gpu| gpu.ordinal) == other.gpu().map(|gpu| gpu.ordinal)
    }

    /// Whether the memory is this device's own.
    pub(crate) fn reaches(&self, memory: &Memory) -> bool {
        self.is_with(memory.device()) && !(memory.is_pinned() && self.stream.is_some())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.gpu() {
            Some(gpu) => write!(f, "cuda:{} ({})", gpu.ordinal, gpu.name),
            None => f.write_str("cpu"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
