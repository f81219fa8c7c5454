//! `orthostep kernels`

mod check;

use std::path::{Path, PathBuf};

pub(super) use check::require_exact;
use clap::Subcommand;
use serde_json::json;

use super::SUCCESS;
use super::output::Output;
use crate::kernel::{LAUNCH_FILE, Launching, Sources};
use crate::lab::files;
use crate::{Error, Result, text};

#[derive(Subcommand)]
pub(super) enum Kernels {
    /// Write the sources, launch.json and a guide to both. An edited file is never overwritten
    Export {
        /// The folder, which is made if need be
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Show each kernel's time, resources and bits, edited beside shipped. With no GPU, its resources alone
    Check(Box<check::Check>),
}

impl Kernels {
    pub fn run(&self, output: Output) -> Result<u8> {
        match self {
            Self::Export { folder } => export(folder, output),
            Self::Check(check) => check.run(output),
        }
    }
}

fn export(folder: &Path, output: Output) -> Result<u8> {
    let mut all = Sources::shipped().files.clone();
    all.insert(LAUNCH_FILE.into(), format!("{:#}\n", json!(Launching::default())));
    all.insert("README.md".into(), include_str!("../../../docs/launches.md").into());
    let edited = |(name, shipped): &(&String, &String)| {
        let path = folder.join(name);
        path.exists() && text::read_text(&path).as_ref() != Ok(*shipped)
    };
    if let Some((name, _)) = all.iter().find(edited) {
        return Err(Error::file(
            &folder.join(name),
            "it is not the shipped file, and would be lost; export to another folder",
        ));
    }
    std::fs::create_dir_all(folder)
        .map_err(|error| Error::file(folder, format!("cannot be written: {error}")))?;
    all.iter()
        .try_for_each(|(name, text)| files::write_bytes(&folder.join(name), text.as_bytes()))?;
    let folder = folder.display().to_string();
    output.record(&json!({"folder": folder, "files": all.keys().collect::<Vec<_>>()}));
    output.text(format!(
        "Wrote {} files. Edit them, and then run: orthostep kernels check --kernel-dir {folder}",
        all.len()
    ));
    Ok(SUCCESS)
}
