//! What a record holds, and the checks that let the pictures trust it.

mod doctor;
mod job;
mod memory;
mod number;
mod parse;
mod record;
mod timeline;
mod timing;
mod training;
mod verdicts;

pub use doctor::Doctor;
pub use job::Job;
pub use memory::{Host, Ledger, Memory, Offload, PURPOSES, Phase, Pinning, Rank, Source};
pub use number::{Amount, Bytes, Count, Spread};
pub use record::{Environment, Record};
pub use timeline::{Span, Stream, Timeline, total_ms};
pub use timing::{Layout, Mode, OffloadTiming, Segments, Timing};
pub use training::{Training, mean};
pub use verdicts::{Parity, Quality};
