//! Writes a kernel's own parameter to device memory. Unlike a copy from the host, that never makes the
//! host wait, and a CUDA graph keeps the bytes.

use super::cuda_struct;

pub(crate) const UPLOAD: &str = "upload";

cuda_struct! {
    pub(crate) struct Upload {
        target: u64,
        count: u64,
        words: [u64; Upload::WORDS],
    }
}

impl Upload {
    /// A kernel's parameters may have 4 KiB.
    pub const WORDS: usize = 508;
}
