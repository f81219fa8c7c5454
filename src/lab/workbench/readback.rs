//! Host copies of two large results, to compare them.

use std::ops::Range;

use crate::{Device, Memory, Result};

/// The copies are pinned, which makes them several times as fast, and are kept for the next use.
pub(super) struct Readback {
    device: Device,
    copies: [Memory; 2],
}

impl Readback {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), copies: [(); 2].map(|()| Memory::empty(device)) }
    }

    /// Copies the same range of both sources to the host, and calls `compare` on the copies.
    pub fn compare<T>(
        &mut self,
        sources: [&Memory; 2],
        bytes: Range<usize>,
        compare: impl FnOnce(&[u8], &[u8]) -> T,
    ) -> Result<T> {
        let all = 0..bytes.len();
        for (copy, source) in self.copies.iter_mut().zip(sources) {
            if copy.len() < all.end {
                *copy = self.device.allocate_pinned(all.end)?;
            }
            self.device.copy(copy, 0, source, bytes.clone())?;
        }
        self.device.synchronize()?;
        let [first, second] = &self.copies;
        first.with_host(all.clone(), |a| second.with_host(all, |b| compare(a, b)))?
    }
}
