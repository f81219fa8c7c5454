//! Names pictures and puts them on disk.

use std::{
    fs,
    path::{Path, PathBuf},
    process,
    sync::atomic::{AtomicUsize, Ordering},
};

use crate::{Error, Result, drawing::raster, pictures::Picture};

const MAX_PART_BYTES: usize = 48;

/// A file name that is safe everywhere, and differs whenever `parts` do.
///
/// Whatever has to be dropped from a part (capitals too, as some file systems ignore case) is made
/// up for by a hash. Only the first part keeps its hyphens, since they also join the parts.
pub fn name(kind: &str, parts: &[&str]) -> String {
    let mut name = kind.to_owned();
    for (index, part) in parts.iter().enumerate() {
        let kept = |c: char| c.is_ascii_alphanumeric() || (c == '-' && index == 0);
        let safe = part.chars().map(|c| if kept(c) { c.to_ascii_lowercase() } else { '_' });
        let safe: String = safe.take(MAX_PART_BYTES).collect();
        name = format!("{name}-{safe}");
        if safe != *part {
            name = format!("{name}.{:08x}", fnv1a(part));
        }
    }
    name + ".png"
}

/// The standard library's hasher may change between releases, and file names must not.
fn fnv1a(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// Each picture's file name and bytes.
pub fn encode(pictures: &[Picture], wanted: &[&'static str]) -> Result<Vec<(String, Vec<u8>)>> {
    if pictures.is_empty() {
        return Err(Error::NothingToDraw { wanted: wanted.to_vec() });
    }
    let encode = |Picture { name, canvas }: &Picture| match raster::png(canvas) {
        Ok(bytes) => Ok((name.clone(), bytes)),
        Err(cause) => Err(Error::Picture { name: name.clone(), cause: cause.to_string() }),
    };
    pictures.iter().map(encode).collect()
}

pub fn save(pictures: &[Picture], wanted: &[&'static str], folder: &Path) -> Result<Vec<PathBuf>> {
    let files = encode(pictures, wanted)?;
    fs::create_dir_all(folder).map_err(|cause| Error::file("make the folder", folder, cause))?;
    files.iter().map(|(name, bytes)| write_atomically(folder.join(name), bytes)).collect()
}

fn write_atomically(path: PathBuf, bytes: &[u8]) -> Result<PathBuf> {
    static WRITES: AtomicUsize = AtomicUsize::new(0);
    let write = WRITES.fetch_add(1, Ordering::Relaxed);
    let partial = path.with_extension(format!("{}-{write}.partial", process::id()));
    match fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, &path)) {
        Ok(()) => Ok(path),
        Err(cause) => {
            // The first failure is the one worth reporting.
            let _ = fs::remove_file(&partial);
            Err(Error::file("write", path, cause))
        }
    }
}
