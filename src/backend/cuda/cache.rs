//! Keeps compiled kernels: loaded ones in memory, and CUBINs on disk.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

use rayon::prelude::*;

use super::nvrtc::{self, Compiled, Nvrtc};
use crate::backend::sources::Sources;
use crate::device::driver::{Function, Gpu};
use crate::op::Variant;
use crate::util::{digest, lock};
use crate::{Error, Result};

/// `ORTHOSTEP_CACHE`, or else `orthostep` in the user's cache folder.
pub(crate) fn folder() -> Option<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let users = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("ORTHOSTEP_CACHE").or_else(|| Some(users()?.join("orthostep")))
}

/// Loads the variants, compiling those that are not in a cache.
pub(crate) fn load(
    gpu: &Gpu,
    sources: &Sources,
    variants: HashSet<Variant>,
) -> Result<HashMap<Variant, Function>> {
    type Loaded = HashMap<(usize, String), HashMap<Variant, Function>>;
    static LOADED: LazyLock<Mutex<Loaded>> = LazyLock::new(Mutex::default);
    // Held throughout, so that ranks in one process compile each variant once.
    let mut loaded = lock(&LOADED);
    let loaded = loaded.entry((gpu.ordinal, sources.digest.clone())).or_default();
    let missing: Vec<_> =
        variants.iter().filter(|v| !loaded.contains_key(v)).map(|v| (sources, v.clone())).collect();
    for ((_, variant), compiled) in missing.iter().zip(compile(&missing, gpu.capability)?) {
        // SAFETY: the CUBIN is fresh from the compiler, or from a file whose checksum holds.
        let function =
            unsafe { Function::load(gpu, &compiled.cubin, variant.name, variant.shared_bytes) }?;
        loaded.insert(variant.clone(), function);
    }
    Ok(variants.iter().map(|variant| (variant.clone(), loaded[variant])).collect())
}

/// Side by side. This needs no GPU.
pub fn compile(wanted: &[(&Sources, Variant)], capability: (u32, u32)) -> Result<Vec<Compiled>> {
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    // Not rayon's shared pool: its threads may be among those that wait for the caller's lock.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(wanted.len().min(32)).build();
    let pool = pool.map_err(|error| Error::driver("starting a thread", error))?;
    let one = |(sources, variant): &(&Sources, Variant)| compile_one(sources, variant, capability);
    pool.install(|| wanted.par_iter().with_max_len(1).map(one).collect())
}

fn compile_one(sources: &Sources, variant: &Variant, capability: (u32, u32)) -> Result<Compiled> {
    let (nvrtc, options) = (Nvrtc::get()?, nvrtc::options(variant, capability));
    let settings = format!("{:?} {options:?} {}", nvrtc.version, *nvrtc::LAYOUTS);
    let texts = sources.of(variant.name).into_iter().flat_map(<[&str; 2]>::from);
    let key = digest(&texts.chain([settings.as_str()]).map(str::as_bytes).collect::<Vec<_>>());
    let path =
        folder().map(|folder| folder.join(format!("{}-{}.kernel", variant.name, &key[..32])));
    let kept = path.as_deref().and_then(read).and_then(|entry| {
        let end = entry.iter().position(|&byte| byte == 0)?;
        Some(Compiled {
            log: String::from_utf8_lossy(&entry[..end]).into(),
            cubin: entry[end + 1..].into(),
            ptx: String::new(),
        })
    });
    kept.map_or_else(
        || {
            let compiled = nvrtc.compile(sources, variant, &nvrtc::LAYOUTS, &options)?;
            // A cache that cannot be written only costs time. `orthostep doctor` reports it.
            let entry = [compiled.log.as_bytes(), &[0], &compiled.cubin].concat();
            path.map(|path| write(&path, &entry));
            Ok(compiled)
        },
        Ok,
    )
}

/// An entry is the compiler's log, a zero, the CUBIN and their digest. One that is cut or altered is not there.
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
