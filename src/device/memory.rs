//! Bytes on a device, ours or the caller's. Every access is checked against their bounds.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use super::driver::Event;
use super::handle::{Device, Inner, Memory};
use super::host;
use crate::error::{HOST, PINNED_HOST};
use crate::util::lock;
use crate::{Error, Result};

/// What the product kernel needs of its workspace, with room to spare.
const ALIGNMENT: u64 = 256;

impl Device {
    /// Queues work that uses these memories. Those of other streams are ordered before and after it.
    /// The host is kept from pinned ones until the work is queued, and then waits for it.
    pub(crate) fn borrow<'a, T>(
        &self,
        memories: impl IntoIterator<Item = &'a Memory>,
        queue: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (mut others, mut pinned) = (BTreeMap::new(), BTreeMap::new());
        for memory in memories.into_iter().filter(|_| self.stream.is_some()) {
            let (Memory(inner), owner) = (memory, memory.device());
            if owner.raw_stream() != self.raw_stream() {
                others.insert(owner.raw_stream(), owner);
            }
            if memory.is_pinned() {
                pinned.insert(Arc::as_ptr(inner).addr(), &inner.host_access);
            }
        }
        let exclusive =
            |access: &'a RwLock<()>| access.write().unwrap_or_else(PoisonError::into_inner);
        let _locks: Vec<_> = pinned.into_values().map(exclusive).collect();
        others.values().try_for_each(|other| self.follow(other))?;
        let queued = queue();
        others.values().try_for_each(|other| other.follow(self)).and(queued)
    }

    /// Memory whose contents are not specified.
    pub fn allocate(&self, bytes: usize) -> Result<Memory> {
        let Some(allocator) = &self.allocator else { return Memory::allocate(self, bytes) };
        let memory = allocator.allocate(&Self { allocator: None, ..self.clone() }, bytes)?;
        self.check_given("allocator", memory, bytes)
    }

    /// Kernels trust the memory that they are handed, so what a caller's code gave is checked.
    pub(crate) fn check_given(&self, source: &str, memory: Memory, bytes: usize) -> Result<Memory> {
        let aligned = self.stream.is_none() || memory.address().is_multiple_of(ALIGNMENT);
        if memory.len() < bytes || !aligned || !self.reaches(&memory) {
            let reason = format!("it must give {bytes} bytes on {self}, aligned to 256");
            return Err(Error::option(source, reason));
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
}

impl Memory {
    /// Wraps the caller's memory. `owner` is dropped with the last handle.
    ///
    /// # Safety
    /// The bytes must be on `device`, initialised if that is the CPU, and valid until `owner` is
    /// dropped. Nothing else may use them during a call that is given a tensor over them.
    pub unsafe fn from_raw(
        device: &Device,
        address: u64,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        Self::new(device, address, len, false, owner)
    }

    fn new(
        device: &Device,
        address: u64,
        len: usize,
        pinned: bool,
        _owner: impl Send + Sync + 'static,
    ) -> Self {
        let (device, history, host_access) = (device.clone(), Mutex::default(), RwLock::new(()));
        Self(Arc::new(Inner { address, len, device, pinned, history, host_access, _owner }))
    }

    /// No bytes, and no allocation.
    pub(crate) fn empty(device: &Device) -> Self {
        Self::new(device, 0, 0, false, ())
    }

    pub(super) fn allocate(device: &Device, len: usize) -> Result<Self> {
        if let Some(gpu) = device.gpu() {
            let allocation = gpu.allocate(len)?;
            return Ok(Self::new(device, allocation.address, len, false, allocation));
        }
        Self::on_host(device, len, false)
    }

    pub(super) fn allocate_pinned(device: &Device, len: usize) -> Result<Self> {
        host::require_bytes(PINNED_HOST, len, "")?;
        let Some(gpu) = device.gpu() else { return Self::on_host(device, len, true) };
        let allocation = gpu.allocate_pinned(len)?;
        Ok(Self::new(device, allocation.address, len, true, allocation))
    }

    fn on_host(device: &Device, len: usize, pinned: bool) -> Result<Self> {
        // Whole 16-byte words, so that the address is as aligned as a product needs.
        let mut words: Vec<u128> =
            bytemuck::allocation::try_zeroed_vec(len.div_ceil(16).max(1)).map_err(|()| {
                Error::OutOfMemory { place: HOST.into(), bytes: len, detail: String::new() }
            })?;
        // Moving the vector does not move its bytes, and it is not used again.
        Ok(Self::new(device, words.as_mut_ptr() as u64, len, pinned, words))
    }

    /// The address of the first byte.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// Where the bytes are, or if they are pinned, the device that streams them.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Whether the bytes are on the host, from [`Device::allocate_pinned`].
    pub fn is_pinned(&self) -> bool {
        self.0.pinned
    }

    /// Counts the calls of [`Self::begin_change`].
    pub(crate) fn changes(&self) -> u64 {
        lock(&self.0.history).changes
    }

    /// Says that another stream uses the bytes until this event.
    pub(crate) fn read_until(&self, end: &Arc<Event>) {
        let reads = &mut lock(&self.0.history).reads;
        reads.retain(|read| read.is_done() != Ok(true));
        reads.push(end.clone());
    }

    /// Makes `device`, which is about to write the bytes, wait for those reads.
    pub(crate) fn begin_change(&self, device: &Device) -> Result<()> {
        lock(&self.0.history).changes += 1;
        self.follow_other_streams(device)
    }

    fn follow_other_streams(&self, device: &Device) -> Result<()> {
        let reads = &mut lock(&self.0.history).reads;
        reads.retain(|read| read.is_done() != Ok(true));
        reads.iter().try_for_each(|read| device.wait_for(Some(read)))
    }

    /// Waits until no queued work uses the bytes.
    fn await_device(&self) -> Result<()> {
        self.follow_other_streams(self.device()).and_then(|()| self.device().synchronize())
    }

    /// The first word of pinned memory as it is now, which queued kernels may still change.
    pub(crate) fn peek(&self) -> Result<u32> {
        let Some(start) = self.host_pointer(&(0..size_of::<u32>()))? else { return Ok(0) };
        let _shared = self.0.host_access.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the word is in bounds, aligned and on the host, and a GPU writes it in one piece.
        Ok(unsafe { start.cast::<u32>().read_volatile() })
    }

    pub(crate) fn address_of(&self, range: &Range<usize>) -> Result<u64> {
        if range.start > range.end || range.end > self.len() {
            let len = self.len();
            return Err(Error::Plan(format!("bytes {range:?} are outside a buffer of {len}")));
        }
        Ok(self.address() + range.start as u64)
    }

    /// Lends out host bytes, once any queued copies of them are done. `look` must not touch this
    /// memory in any other way.
    pub(crate) fn with_host<T>(
        &self,
        range: Range<usize>,
        look: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let Some(start) = self.host_pointer(&range)? else { return Ok(look(&[])) };
        let _shared = self.0.host_access.read().unwrap_or_else(PoisonError::into_inner);
        self.await_device()?;
        // SAFETY: the range is in bounds and on the host, and the lock keeps writers out, a GPU too.
        Ok(look(unsafe { std::slice::from_raw_parts(start, range.len()) }))
    }

    /// As [`Self::with_host`], to write.
    pub(crate) fn with_host_mut(
        &self,
        range: Range<usize>,
        change: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        let Some(start) = self.host_pointer(&range)? else { return Ok(()) };
        let _exclusive = self.0.host_access.write().unwrap_or_else(PoisonError::into_inner);
        self.await_device()?;
        // SAFETY: the range is in bounds and on the host, and the lock keeps everyone else out.
        change(unsafe { std::slice::from_raw_parts_mut(start, range.len()) });
        Ok(())
    }

    /// `None` for an empty range, whose address may be null.
    fn host_pointer(&self, range: &Range<usize>) -> Result<Option<*mut u8>> {
        if self.device().gpu().is_some() && !self.is_pinned() {
            return Err(Error::Plan("the host was asked to touch device memory".into()));
        }
        Ok(Some(self.address_of(range)? as *mut u8).filter(|_| !range.is_empty()))
    }
}
