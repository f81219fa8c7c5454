//! The record of a machine's check: `doctor`.

use serde::Deserialize;

use super::{Amount, Bytes, Count, Spread, parse::ensure};

#[derive(Debug, Deserialize)]
pub struct Doctor {
    pub ranks: Count,
    pub gpus: u32,
    pub backend: String,
    pub transport: String,
    pub against: String,
    pub parity: Vec<Case>,
    pub layout: String,
    pub matrices: Count,
    pub shape: [Count; 2],
    pub kernels: Vec<String>,
    pub ms: Amount,
    pub spread_ms: Spread,
    pub exchange: Option<Exchange>,
}

#[derive(Debug, Deserialize)]
pub struct Case {
    pub layout: String,
    pub equal: bool,
}

#[derive(Debug, Deserialize)]
pub struct Exchange {
    pub ms: Amount,
    pub spread_ms: Spread,
    pub compute: Compute,
    pub sent_bytes: Bytes,
    pub gb_s: Amount,
    pub hidden: Option<f64>,
}

#[derive(Debug, Deserialize)]
pub struct Compute {
    pub ms: Amount,
    pub spread_ms: Spread,
}

impl Doctor {
    pub(super) fn check(&self) -> Result<(), String> {
        ensure(!self.parity.is_empty(), "parity: expected at least one case")?;
        let hidden = self.exchange.as_ref().and_then(|exchange| exchange.hidden);
        let is_share = hidden.is_none_or(|share| (0.0..=1.0).contains(&share));
        ensure(is_share, "exchange.hidden: expected a number from 0 to 1")
    }

    pub fn is_equal(&self) -> bool {
        self.parity.iter().all(|case| case.equal)
    }

    pub fn shares_gpus(&self) -> bool {
        (1..self.ranks.0).contains(&(self.gpus as usize))
    }
}
