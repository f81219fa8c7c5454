//! The host's memory, by the kernel's count.

use std::fs::read_to_string;

use crate::{Error, Result};

/// The number after `key` in one of the kernel's files. `None` off Linux.
fn field(path: &str, key: &str) -> Option<usize> {
    let text = read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

/// What is free or can be freed, within any container's limit.
fn available_bytes() -> Option<usize> {
    let machine = field("/proc/meminfo", "MemAvailable:")? << 10;
    let container = field("/sys/fs/cgroup/memory.max", "").map(|limit| {
        let held = ["anon ", "shmem "].map(|key| field("/sys/fs/cgroup/memory.stat", key));
        limit.saturating_sub(held.into_iter().flatten().sum())
    });
    Some(machine.min(container.unwrap_or(usize::MAX)))
}

/// Refuses to take memory for which the system would kill the process.
pub(crate) fn require_bytes(place: &str, bytes: usize, advice: &str) -> Result<()> {
    match available_bytes().filter(|&available| available < bytes) {
        None => Ok(()),
        Some(available) => {
            let detail = format!(", {} MiB available{advice}", available >> 20);
            Err(Error::OutOfMemory { place: place.into(), bytes, detail })
        }
    }
}

/// What this process has in physical memory.
pub(crate) fn resident_bytes() -> Result<usize> {
    let missing = || Error::missing("/proc/self/status", "this measurement needs Linux");
    field("/proc/self/status", "VmRSS:").map(|kib| kib << 10).ok_or_else(missing)
}
