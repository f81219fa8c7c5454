//! The calls by which a checkpoint reaches the disk. The simulation of faults sees each one first.

use std::cell::RefCell;
use std::io;
use std::path::Path;

/// What is about to be done to a path.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "this is not part of the API")]
pub enum DiskCall<'a> {
    Create,
    Write,
    Sync,
    RenameTo(&'a Path),
    Remove,
    Read,
}

type Hook = Box<dyn Fn(DiskCall, &Path) -> io::Result<()>>;

thread_local! {
    static HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) };
}

/// Has `hook` run before each of this thread's calls. If it fails, so does the call, with no effect.
pub fn intercept_disk(hook: Hook) {
    HOOK.set(Some(hook));
}

pub(super) fn call<'a, T>(
    call: DiskCall,
    path: &'a Path,
    work: impl FnOnce(&'a Path) -> io::Result<T>,
) -> io::Result<T> {
    HOOK.with_borrow(|hook| hook.iter().try_for_each(|hook| hook(call, path)))?;
    work(path)
}

pub(super) fn rename(from: &Path, to: &Path) -> io::Result<()> {
    call(DiskCall::RenameTo(to), from, |from| std::fs::rename(from, to))
}
