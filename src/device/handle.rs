//! Devices, and memory on them. Each refers to the other: memory knows its device, and a device may
//! have an allocator.

use std::fmt;
use std::sync::{Arc, Mutex, RwLock};
use std::time::Duration;

use super::driver::{Event, Gpu, Stream};
use super::trace::Trace;
use crate::plan::Queue;
use crate::{Result, TensorCore};

/// The CPU, or one stream of a GPU. Work given to one `Device` or its clones runs in order.
///
/// A call may be given tensors of another stream of the same GPU. It then runs after the work that is
/// queued there, and before any that follows.
#[derive(Clone)]
pub struct Device {
    pub(super) stream: Option<Stream>,
    pub(super) allocator: Option<Arc<dyn Allocator>>,
    /// Whose rounding the CPU backend follows. A GPU has its own.
    pub(crate) emulated: TensorCore,
    /// Makes the CPU backend run each plan in a legal order picked by this seed, on poisoned scratch.
    pub(crate) order_seed: Option<u64>,
    /// Holds one of a plan's streams back: on a GPU by this time before each operation, and in a
    /// seeded order for as long as is legal.
    pub(crate) lag: Option<(Queue, Duration)>,
    /// Where to note the operations of the plans that it runs.
    pub(crate) trace: Option<Trace>,
}

impl Device {
    /// The CPU backend, which runs the GPU's plans and gives a Hopper GPU's bits.
    pub fn cpu() -> Self {
        let emulated = TensorCore::Hopper;
        Self { stream: None, allocator: None, emulated, order_seed: None, lag: None, trace: None }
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

    pub(crate) fn stream(&self) -> Option<&Stream> {
        self.stream.as_ref()
    }

    pub(crate) fn gpu(&self) -> Option<&'static Gpu> {
        self.stream.as_ref().map(Stream::gpu)
    }

    pub(crate) fn is_capturing(&self) -> Result<bool> {
        self.stream.as_ref().map_or(Ok(false), Stream::is_capturing)
    }

    /// The same place, with a stream of its own.
    pub(crate) fn fork(&self, high_priority: bool) -> Result<Self> {
        let stream = self.gpu().map(|gpu| Stream::new(gpu, high_priority)).transpose()?;
        Ok(Self { stream, ..self.clone() })
    }

    /// An event that completes with the work given so far. The CPU has already done it.
    pub(crate) fn record_event(&self) -> Result<Option<Event>> {
        self.stream.as_ref().map(Stream::record_event).transpose()
    }

    pub(crate) fn wait_for(&self, event: Option<&Event>) -> Result<()> {
        self.stream.as_ref().zip(event).map_or(Ok(()), |(stream, event)| stream.wait_for(event))
    }

    /// Makes later work wait for all that another stream has been given so far. For the Python
    /// package, and not part of the API.
    #[doc(hidden)]
    pub fn follow(&self, other: &Self) -> Result<()> {
        self.wait_for(other.record_event()?.as_ref())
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

/// A source of memory in place of the built-in one, such as a framework's caching allocator.
pub trait Allocator: Send + Sync {
    /// Gives at least `bytes` on `device`, on a GPU aligned to 256. `device` itself has the
    /// built-in allocator. Work on its stream may still be queued when the memory is dropped.
    fn allocate(&self, device: &Device, bytes: usize) -> Result<Memory>;

    /// Gives at least `bytes` of [`Device::allocate_pinned`]'s memory, for offloaded state.
    fn allocate_pinned(&self, device: &Device, bytes: usize) -> Result<Memory> {
        device.allocate_pinned(bytes)
    }
}

/// A shared handle to bytes on a device.
#[derive(Clone)]
pub struct Memory(pub(super) Arc<Inner>);

pub(super) struct Inner<Owner: ?Sized = dyn Send + Sync> {
    pub address: u64,
    pub len: usize,
    pub device: Device,
    pub pinned: bool,
    pub history: Mutex<History>,
    /// Makes host slices of the bytes obey Rust's borrowing rules.
    pub host_access: RwLock<()>,
    /// Frees the bytes when it is dropped.
    pub _owner: Owner,
}

/// Ties the steps that change a weight to the gathers that read it.
#[derive(Default)]
pub(super) struct History {
    pub changes: u64,
    /// The ends of its uses on other streams.
    pub reads: Vec<Arc<Event>>,
}
