//! Prefetches many tensors' metadata (sizes, strides and addresses) into the CPU's cache.
//!
//! Forward and backward push it out. A loop over the tensors would then wait for each one's in turn,
//! which takes about twice as long.

use pyo3::intern;
use pyo3::prelude::*;

const LINE_BYTES: usize = 64;
/// The most cache lines that PyTorch's `TensorImpl` can span.
const LINES: usize = 4;

/// Addresses to prefetch. Nothing reads through them, so one that is out of date does no harm.
pub struct CacheLines(Vec<usize>);

impl CacheLines {
    /// Of tensors or storages: each Python object, and the C++ object behind it.
    pub fn of<'a, 'py: 'a>(objects: impl Iterator<Item = &'a Bound<'py, PyAny>>) -> Self {
        let mut lines = Vec::new();
        for object in objects {
            lines.push(object.as_ptr().addr());
            let inner = object.getattr(intern!(object.py(), "_cdata"));
            if let Ok(start) = inner.and_then(|it| it.extract::<usize>()) {
                lines.extend((start..).step_by(LINE_BYTES).take(LINES));
            }
        }
        Self(lines)
    }

    /// Does nothing except on x86-64, the only target for which stable Rust has the instruction.
    pub fn prefetch(&self) {
        for &_line in &self.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch cannot fault, whatever its address.
            unsafe {
                use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
                _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(_line));
            }
        }
    }
}
