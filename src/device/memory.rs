//! Bytes on a device, ours or the caller's. Every access is checked against their bounds.

use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use super::Device;
use crate::{Error, Result};

/// What the product kernel needs of its workspace, with room to spare.
pub(super) const ALIGNMENT: u64 = 256;

/// A source of memory in place of the built-in one, such as a framework's caching allocator.
pub trait Allocator: Send + Sync {
    /// Gives at least `bytes` on `device`, on a GPU aligned to 256. `device` itself has the
    /// built-in allocator. Work on its stream may still be queued when the memory is dropped.
    fn allocate(&self, device: &Device, bytes: usize) -> Result<Memory>;
}

/// A shared handle to bytes on a device.
#[derive(Clone)]
pub struct Memory(Arc<Inner>);

struct Inner {
    address: u64,
    len: usize,
    device: Device,
    /// Makes host slices of the bytes obey Rust's borrowing rules.
    host_access: RwLock<()>,
    _owner: Box<dyn Send + Sync>,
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
        let (device, host_access) = (device.clone(), RwLock::new(()));
        Self(Arc::new(Inner { address, len, device, host_access, _owner: Box::new(owner) }))
    }

    pub(super) fn allocate(device: &Device, len: usize) -> Result<Self> {
        if let Some(gpu) = device.gpu() {
            let allocation = gpu.allocate(len)?;
            // SAFETY: the allocation has these bytes, and nothing else knows of it.
            return Ok(unsafe { Self::from_raw(device, allocation.address, len, allocation) });
        }
        // Whole 16-byte words, so that the address is as aligned as a product needs.
        let mut words: Vec<u128> =
            bytemuck::allocation::try_zeroed_vec(len.div_ceil(16).max(1)).map_err(|()| {
                Error::OutOfMemory { place: "host".into(), bytes: len, detail: String::new() }
            })?;
        // SAFETY: the vector has these bytes, moving it does not move them, and it is not used again.
        Ok(unsafe { Self::from_raw(device, words.as_mut_ptr() as u64, len, words) })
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

    /// Where the bytes are.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn address_of(&self, range: &Range<usize>) -> Result<u64> {
        if range.start > range.end || range.end > self.len() {
            return Err(Error::Plan(format!(
                "bytes {range:?} are outside a buffer of {}",
                self.len()
            )));
        }
        Ok(self.address() + range.start as u64)
    }

    /// Lends out host bytes. `look` must not touch this memory in any other way.
    pub(crate) fn with_host<T>(
        &self,
        range: Range<usize>,
        look: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let Some(start) = self.host_pointer(&range)? else { return Ok(look(&[])) };
        let _shared = self.0.host_access.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the range is in bounds and on the host, and the lock keeps writers out.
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
        // SAFETY: the range is in bounds and on the host, and the lock keeps everyone else out.
        change(unsafe { std::slice::from_raw_parts_mut(start, range.len()) });
        Ok(())
    }

    /// `None` for an empty range, whose address may be null.
    fn host_pointer(&self, range: &Range<usize>) -> Result<Option<*mut u8>> {
        if self.device().gpu().is_some() {
            return Err(Error::Plan("the host was asked to touch device memory".into()));
        }
        Ok(Some(self.address_of(range)? as *mut u8).filter(|_| !range.is_empty()))
    }
}

/// Transfers, in order with this device's other work.
impl Device {
    /// The address of a range of memory that is on this device.
    fn locate(&self, memory: &Memory, range: &Range<usize>) -> Result<u64> {
        if !self.reaches(memory) {
            return Err(Error::Plan(format!("{self} cannot reach memory on {}", memory.device())));
        }
        memory.address_of(range)
    }

    pub(crate) fn write(&self, memory: &Memory, start: usize, bytes: &[u8]) -> Result<()> {
        let range = start..start + bytes.len();
        match self.stream() {
            _ if bytes.is_empty() => Ok(()),
            // SAFETY: `locate` checks the range.
            Some(stream) => unsafe { stream.upload(self.locate(memory, &range)?, bytes) },
            None => memory.with_host_mut(range, |target| target.copy_from_slice(bytes)),
        }
    }

    pub(crate) fn read(&self, memory: &Memory, range: Range<usize>) -> Result<Vec<u8>> {
        let Some(stream) = self.stream() else { return memory.with_host(range, <[u8]>::to_vec) };
        let address = self.locate(memory, &range)?;
        let mut bytes = vec![0; range.len()];
        if !bytes.is_empty() {
            // SAFETY: `locate` checked the range.
            unsafe { stream.download(address, &mut bytes) }?;
        }
        Ok(bytes)
    }

    pub(crate) fn fill(&self, memory: &Memory, byte: u8) -> Result<()> {
        let all = 0..memory.len();
        match self.stream() {
            _ if all.is_empty() => Ok(()),
            // SAFETY: `locate` checks the range.
            Some(stream) => unsafe { stream.fill(self.locate(memory, &all)?, all.len(), byte) },
            None => memory.with_host_mut(all, |bytes| bytes.fill(byte)),
        }
    }

    pub(crate) fn copy(
        &self,
        target: &Memory,
        start: usize,
        source: &Memory,
        range: Range<usize>,
    ) -> Result<()> {
        // Going through a vector holds one lock at a time, so opposite copies cannot deadlock.
        let Some(stream) = self.stream() else {
            return self.write(target, start, &self.read(source, range)?);
        };
        let to = self.locate(target, &(start..start + range.len()))?;
        // SAFETY: `locate` checks both ranges.
        unsafe { stream.copy(to, self.locate(source, &range)?, range.len()) }
    }
}
