//! Keeps compiled kernels: loaded ones in memory, and CUBINs on disk.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

use rayon::prelude::*;

use super::nvrtc::{self, Nvrtc};
use crate::device::driver::{Function, Gpu};
use crate::kernel::{HEADERS, Variant};
use crate::{Result, digest, lock};

/// `ORTHOSTEP_CACHE`, or else `orthostep` in the user's cache folder.
pub(crate) fn folder() -> Option<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let users = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("ORTHOSTEP_CACHE").or_else(|| Some(users()?.join("orthostep")))
}

/// Loads the variants, compiling side by side those that are not in a cache.
pub(super) fn load(gpu: &Gpu, variants: HashSet<Variant>) -> Result<HashMap<Variant, Function>> {
    static LOADED: LazyLock<Mutex<HashMap<(usize, Variant), Function>>> =
        LazyLock::new(Mutex::default);
    // Held throughout, so that ranks in one process compile each variant once.
    let mut loaded = lock(&LOADED);
    let missing: Vec<Variant> =
        variants.iter().copied().filter(|&v| !loaded.contains_key(&(gpu.ordinal, v))).collect();
    // Not rayon's shared pool: its threads may be among those that wait for the lock.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(missing.len().clamp(1, 16));
    let compile = || {
        missing
            .par_iter()
            .map(|&variant| cubin(variant, gpu.capability))
            .collect::<Result<Vec<_>>>()
    };
    let cubins = match missing.len() {
        0 => Vec::new(),
        _ => pool
            .build()
            .map_err(|error| crate::Error::driver("starting a thread", error))?
            .install(compile)?,
    };
    for (&variant, cubin) in missing.iter().zip(cubins) {
        // SAFETY: the CUBIN is fresh from the compiler, or from a file whose checksum holds.
        let function =
            unsafe { Function::load(gpu, &cubin, variant.source().0, variant.shared_bytes()) }?;
        loaded.insert((gpu.ordinal, variant), function);
    }
    Ok(variants.into_iter().map(|variant| (variant, loaded[&(gpu.ordinal, variant)])).collect())
}

fn cubin(variant: Variant, capability: (u32, u32)) -> Result<Vec<u8>> {
    let (nvrtc, options) = (Nvrtc::get()?, nvrtc::options(variant, capability));
    let (name, source) = variant.source();
    let settings = format!("{:?} {options:?}", nvrtc.version);
    let texts =
        [settings.as_str(), source].into_iter().chain(HEADERS.iter().map(|header| header.1));
    let key = digest(&texts.map(str::as_bytes).collect::<Vec<_>>());
    let path = folder().map(|folder| folder.join(format!("{name}-{}.cubin", &key[..32])));
    if let Some(cubin) = path.as_deref().and_then(read) {
        return Ok(cubin);
    }
    let cubin = nvrtc.compile(variant, &options)?.cubin;
    // A cache that cannot be written only costs time. `orthostep doctor` reports it.
    path.map(|path| write(&path, &cubin));
    Ok(cubin)
}

/// An entry is the CUBIN followed by its digest. One that is cut or altered is not there.
fn read(path: &Path) -> Option<Vec<u8>> {
    let mut cubin = std::fs::read(path).ok()?;
    let checksum = cubin.split_off(cubin.len().checked_sub(digest(&[]).len())?);
    (checksum == digest(&[&cubin]).as_bytes()).then_some(cubin)
}

/// Entries are renamed into place, so processes may race to write one.
fn write(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[cubin, digest(&[cubin]).as_bytes()].concat())?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/entry.cubin");
        write(&path, b"machine code").unwrap();
        assert_eq!(read(&path).unwrap(), b"machine code");
        let whole = std::fs::read(&path).unwrap();
        for damaged in [&whole[1..], &whole[..whole.len() - 1], &whole[..3]] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(read(&path), None);
        }
    }
}
