//! Records of time: `orthogonalize`, `step`, `offload`, `segments`, `layout` and `kernel`.

use serde::Deserialize;

use super::{
    Amount, Bytes, Count, Distance, Offload, Spread,
    parse::{if_understood, string_enum},
};
use crate::drawing::units::bytes;

#[derive(Debug, Deserialize)]
pub struct Timing {
    pub workload: String,
    pub peer: String,
    pub ms: Amount,
    pub spread_ms: Option<Spread>,
    pub runs: Option<Count>,
    workspace_mib: Option<Amount>,
    pub cublas_ms: Option<Amount>,
    pub floor_ms: Option<Amount>,
    pub kernels: Option<Vec<String>>,
    /// Matrices, rows and columns.
    #[serde(default, deserialize_with = "if_understood")]
    pub shape: Option<[Count; 3]>,
    /// Against f64. `Some(None)` where the result was not finite.
    #[serde(default, deserialize_with = "if_understood")]
    pub error: Option<Option<Distance>>,
    #[serde(default, deserialize_with = "if_understood")]
    pub same_in_batches: Option<bool>,
}

impl Timing {
    pub fn is_ours(&self) -> bool {
        self.peer == "orthostep"
    }

    pub fn workspace_bytes(&self) -> Option<f64> {
        self.workspace_mib.map(|mib| mib.0 * f64::from(1 << 20))
    }
}

string_enum!(Mode { Pipeline = "pipeline", PerReplica = "per-replica", AllGather = "all-gather" });

#[derive(Debug, Deserialize)]
pub struct Layout {
    pub workload: String,
    pub layout: String,
    pub mode: Mode,
    pub ranks: Count,
    pub rank: u32,
    pub compute_ms: Amount,
    pub spread_ms: Spread,
    pub traffic_bytes: Bytes,
    pub link_gb_s: Amount,
    pub traffic_ms: Amount,
    pub ms: Amount,
    pub forecast: bool,
    pub peak_bytes: Bytes,
}

impl Layout {
    /// The spread is that of the compute alone; traffic only moves it along.
    pub fn total_spread_ms(&self) -> Spread {
        Spread(self.spread_ms.0.map(|ms| ms + self.traffic_ms.0))
    }
}

/// The job `offload`.
#[derive(Debug, Deserialize)]
pub struct OffloadTiming {
    pub workload: String,
    pub weights: String,
    pub offload: Offload,
    pub moved_bytes: Bytes,
    pub ms: Amount,
    pub spread_ms: Spread,
    pub link_ms: Amount,
    pub resident_ms: Amount,
    pub in_turn_ms: Amount,
    pub staging_bytes: Bytes,
}

string_enum!(Registration { Window = "window", Plain = "plain", None = "none" });

#[derive(Debug, Deserialize)]
pub struct Segments {
    pub segments: Count,
    segment_bytes: Bytes,
    pub iterations: Count,
    pub cursor_ns: Amount,
    pub snapshot_ns: Amount,
    registration: Registration,
}

impl Segments {
    pub fn setting(&self) -> String {
        format!("{} each, registration: {}", bytes(self.segment_bytes.0), self.registration.name())
    }
}

string_enum!(Build { Shipped = "shipped", Edited = "edited" });

#[derive(Debug, Deserialize)]
pub struct Kernel {
    pub workload: String,
    pub kernel: String,
    pub build: Build,
    pub ms: Option<Amount>,
    pub spread_ms: Option<Spread>,
    pub floor_ms: Option<Amount>,
    pub registers: u32,
    pub spill_bytes: Bytes,
    pub shared_bytes: Bytes,
    pub verdict: Option<String>,
}
