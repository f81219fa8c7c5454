//! Writes the shipped kernels to a folder, for editing.

use std::path::Path;

use serde_json::json;

use crate::inspect::{LAUNCH_FILE, LaunchFile, Sources, read_text};
use crate::lab::model::files;
use crate::{Error, Result};

/// Returns the files' names. An edited file is never overwritten.
pub fn export_kernels(folder: &Path) -> Result<Vec<String>> {
    let mut all = Sources::shipped().files.clone();
    all.insert(LAUNCH_FILE.into(), format!("{:#}\n", json!(LaunchFile::default())));
    all.insert("README.md".into(), include_str!("../../../docs/launches.md").into());
    for (name, shipped) in &all {
        let path = folder.join(name);
        if path.exists() && read_text(&path).as_ref() != Ok(shipped) {
            let reason = "it is not the shipped file, and would be lost; export to another folder";
            return Err(Error::file(&path, reason));
        }
    }
    files::make_folder(folder)?;
    for (name, text) in &all {
        files::write_bytes(&folder.join(name), text.as_bytes())?;
    }
    Ok(all.into_keys().collect())
}
