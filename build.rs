//! Lists the files of `cuda/`, so that `src/backend/sources.rs` embeds every one.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=cuda");
    let names = fs::read_dir("cuda")?.map(|entry| entry.map(|it| it.file_name()));
    let mut names: Vec<_> = names.collect::<io::Result<_>>()?;
    names.sort();
    let names = names.iter().filter_map(|name| name.to_str());
    // Editors keep locks and drafts under names that start with a dot.
    let is_source =
        |it: &&str| !it.starts_with('.') && (it.ends_with(".cu") || it.ends_with(".cuh"));
    let list = format!("shipped!{:?}", Vec::from_iter(names.filter(is_source)));
    fs::write(Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("shipped.rs"), list)
}
