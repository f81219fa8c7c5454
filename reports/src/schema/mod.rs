//! What a record holds, and the checks that let the pictures trust it.

mod doctor;
mod job;
mod memory;
mod number;
mod parity;
mod parse;
mod quality;
mod ranking;
mod record;
mod timeline;
mod timing;
mod training;
mod training_step;

pub use doctor::Doctor;
pub use job::Job;
pub use memory::{Host, Ledger, Memory, Offload, PURPOSES, Phase, Pinning, Rank, Source};
pub use number::{Amount, Bytes, Count, Distance, Spread};
pub use parity::Parity;
pub use quality::Quality;
pub use ranking::Ranking;
pub use record::{Environment, Record};
pub use timeline::{Span, Stream, Timeline, total_ms};
pub use timing::{Build, Layout, Mode, OffloadTiming, Segments, Timing};
pub use training::{Training, mean};
pub use training_step::TrainingStep;
