//! Two helpers that most modules need.

use std::sync::{Mutex, MutexGuard, PoisonError};

use sha2::{Digest, Sha256};

/// Nothing here panics while it holds a lock with its data half changed, so poison means nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// SHA-256 of the parts, each after its length, in hexadecimal.
pub(crate) fn digest(parts: &[&[u8]]) -> String {
    let add = |hash: Sha256, part: &&[u8]| {
        hash.chain_update((part.len() as u64).to_le_bytes()).chain_update(part)
    };
    format!("{:x}", parts.iter().fold(Sha256::new(), add).finalize())
}
