//! Measurements of time and memory, and the records that hold them.

mod cublas;
pub(crate) mod environment;
pub(crate) mod exchange;
mod fixture;
pub(crate) mod host;
pub(crate) mod latency;
pub(crate) mod layouts;
pub(crate) mod memory;
pub(crate) mod offload;
pub(crate) mod oracle_rate;
pub(crate) mod records;
pub(crate) mod segments;
pub(crate) mod speed;
pub(crate) mod timeline;
mod timing;

pub use fixture::BenchFixture;
pub use timing::pause;
pub(crate) use timing::{TIMING_SECONDS, Timing, time_for};
