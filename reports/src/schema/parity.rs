//! The `parity` record: whether one case gave the bits of its reference.

use serde::Deserialize;

use super::{Count, parse::if_understood};

#[derive(Debug, Deserialize)]
pub struct Parity {
    pub case: String,
    pub model: String,
    pub layout: String,
    pub ranks: Count,
    pub backend: String,
    pub transport: String,
    pub simulated: bool,
    pub against: String,
    pub steps: Count,
    pub equal: bool,
    pub digest: String,
    #[serde(default, deserialize_with = "if_understood")]
    pub mismatch: Option<Mismatch>,
    #[serde(default, deserialize_with = "if_understood")]
    pub kernels: Option<Vec<String>>,
}

/// The first place where the bits differ.
#[derive(Debug, Deserialize)]
pub struct Mismatch {
    pub tensor: String,
    rank: Option<u64>,
    /// The command calls the buffer `part`.
    part: Option<String>,
    buffer: Option<String>,
    coordinate: Option<Vec<u64>>,
    detail: Option<String>,
}

impl Mismatch {
    /// Where in the tensor it is, and what was found there.
    pub fn particulars(&self) -> String {
        let parts = [
            self.part.clone().or(self.buffer.clone()),
            self.rank.map(|rank| format!("rank {rank}")),
            self.coordinate.as_ref().filter(|it| !it.is_empty()).map(|it| format!("at {it:?}")),
            self.detail.clone(),
        ];
        Vec::from_iter(parts.into_iter().flatten()).join(", ")
    }
}

impl Parity {
    /// With the tensor at fault, where the record names one.
    pub fn verdict(&self) -> String {
        match &self.mismatch {
            _ if self.equal => "equal".into(),
            Some(mismatch) => format!("DIFFERS in {}", mismatch.tensor),
            None => "DIFFERS".into(),
        }
    }

    pub fn short_digest(&self) -> String {
        self.digest.chars().take(8).collect()
    }
}
