//! The stored files, and the command.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

pub fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/release-0.1").join(name)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Runs the command in `folder`, with each of `files` after its flag. Returns what it printed as
/// JSON, or its message if it failed.
pub fn run(folder: &Path, arguments: &str, files: &[(&str, &Path)]) -> Result<Vec<Value>, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_orthostep"));
    command.current_dir(folder).arg("--json").args(arguments.split_whitespace());
    for (flag, path) in files {
        command.arg(flag).arg(path);
    }
    let output = command.output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    let lines = String::from_utf8(output.stdout).unwrap();
    Ok(lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
}
