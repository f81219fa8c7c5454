//! Records of memory: `memory`, `host` and `pinning`.

use serde::Deserialize;

use super::{
    Amount, Bytes, Count,
    parse::{ensure, string_enum},
};

string_enum!(Offload { None = "none", State = "state", All = "all" });

impl Offload {
    pub fn label(self) -> String {
        format!("offload {}", self.name())
    }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(expecting = "a ledger object")]
pub struct Ledger {
    pub state_bytes: Bytes,
    staging_bytes: Bytes,
    scratch_bytes: Bytes,
    exchange_bytes: Bytes,
    table_bytes: Bytes,
    gathered_bytes: Bytes,
    spare_bytes: Bytes,
    pub pinned_bytes: Bytes,
}

impl Ledger {
    fn on_device(&self) -> [f64; 7] {
        [
            self.state_bytes.0,
            self.staging_bytes.0,
            self.scratch_bytes.0,
            self.exchange_bytes.0,
            self.table_bytes.0,
            self.gathered_bytes.0,
            self.spare_bytes.0,
        ]
    }

    pub fn device_bytes(&self) -> f64 {
        self.on_device().iter().sum()
    }
}

/// What device memory is for, in the order of [`Rank::by_purpose`].
pub const PURPOSES: [&str; 9] = [
    "weights",
    "gradients",
    "state",
    "staging",
    "scratch",
    "exchange",
    "tables",
    "gathered",
    "spare",
];

#[derive(Debug, Deserialize)]
#[serde(expecting = "an object for each rank")]
pub struct Rank {
    pub rank: u32,
    weight_bytes: Bytes,
    gradient_bytes: Bytes,
    pub forecast: Ledger,
    pub measured: Option<Ledger>,
    pub driver_bytes: Option<Bytes>,
}

impl Rank {
    pub fn by_purpose(&self, ledger: &Ledger) -> impl Iterator<Item = f64> {
        [self.weight_bytes.0, self.gradient_bytes.0].into_iter().chain(ledger.on_device())
    }

    /// What the trainer holds whatever the optimizer is.
    pub fn model_bytes(&self) -> f64 {
        self.weight_bytes.0 + self.gradient_bytes.0
    }

    pub fn device_bytes(&self, ledger: &Ledger) -> f64 {
        self.model_bytes() + ledger.device_bytes()
    }
}

/// Which of a rank's two ledgers is meant.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Forecast,
    Measured,
}

impl Source {
    fn of(self, rank: &Rank) -> Option<&Ledger> {
        match self {
            Self::Forecast => Some(&rank.forecast),
            Self::Measured => rank.measured.as_ref(),
        }
    }
}

#[derive(Debug, Deserialize)]
pub struct Memory {
    pub workload: String,
    pub layout: String,
    pub offload: Offload,
    weights: String,
    momentum: String,
    pub ranks_a_host: Count,
    pub device_capacity_bytes: Bytes,
    pub host_capacity_bytes: Option<Bytes>,
    pub other_device_bytes: Bytes,
    pub other_host_bytes: Bytes,
    pub ranks: Vec<Rank>,
    pub simulated: Option<bool>,
}

impl Memory {
    pub(super) fn check(&self) -> Result<(), String> {
        ensure(!self.ranks.is_empty(), "ranks: expected at least one rank")?;
        ensure(self.device_capacity_bytes.0 > 0.0, "device_capacity_bytes: expected more than 0")?;
        let host_has_room = self.host_capacity_bytes.is_none_or(|bytes| bytes.0 > 0.0);
        ensure(host_has_room, "host_capacity_bytes: expected more than 0, or null")?;
        // A rank left out would silently lower its host's total.
        match self.ranks.iter().zip(0..).find(|(rank, place)| rank.rank != *place) {
            Some((Rank { rank, .. }, place)) => {
                Err(format!("ranks[{place}]: expected rank {place}, found rank {rank}"))
            }
            None => Ok(()),
        }
    }

    pub fn types(&self) -> String {
        format!("{} weights, {} momentum", self.weights, self.momentum)
    }

    /// The first of the ranks that hold the most on their device.
    pub fn fullest(&self, source: Source) -> Option<(&Rank, &Ledger)> {
        let known = self.ranks.iter().rev().filter_map(|rank| Some((rank, source.of(rank)?)));
        known.max_by(|a, b| a.0.device_bytes(a.1).total_cmp(&b.0.device_bytes(b.1)))
    }

    /// Each host's pinned bytes, where all of its ranks have that ledger.
    pub fn pinned_by_host(&self, source: Source) -> impl Iterator<Item = Option<f64>> {
        let pinned = move |rank| Some(source.of(rank)?.pinned_bytes.0);
        self.ranks.chunks(self.ranks_a_host.0).map(move |host| host.iter().map(pinned).sum())
    }

    pub fn most_pinned_bytes(&self, source: Source) -> Option<f64> {
        self.pinned_by_host(source).flatten().reduce(f64::max)
    }
}

#[derive(Debug, Deserialize)]
#[serde(expecting = "an object for each phase")]
pub struct Phase {
    pub phase: String,
    pub resident_bytes: Bytes,
    pub offloaded_bytes: Bytes,
}

#[derive(Debug, Deserialize)]
pub struct Host {
    pub workload: String,
    pub ranks: Count,
    pub pinned_bytes: Bytes,
    /// A difference of two measurements, so noise can take it below zero.
    pub ratio: f64,
    pub phases: Vec<Phase>,
    pub simulated: Option<bool>,
}

impl Host {
    pub(super) fn check(&self) -> Result<(), String> {
        ensure(!self.phases.is_empty(), "phases: expected at least one phase")?;
        let cause = format!("ratio: expected a number from -1e6 to 1e6, found {:?}", self.ratio);
        ensure(self.ratio.abs() <= 1e6, cause)
    }
}

#[derive(Debug, Deserialize)]
pub struct Pinning {
    pub bytes: Bytes,
    pub pinned_resident_bytes: Bytes,
    pub ordinary_resident_bytes: Bytes,
    pub pinned_ms: Amount,
    pub ordinary_ms: Amount,
}
