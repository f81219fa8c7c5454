//! One file for each kind of picture, and the parts that some of them share.

mod catalogue;
mod coefficients;
pub mod compare;
mod contest;
mod doctor;
mod entrants;
mod figures;
mod host;
mod layout;
mod memory;
mod offload;
mod pairs;
mod parity;
mod peers;
mod phrases;
mod picture;
mod pinning;
mod quality;
mod ranking;
mod ranks;
mod segments;
mod speed_ups;
mod standings;
mod timeline;
mod training;
mod training_step;
pub mod workloads;

pub use catalogue::of;
pub use picture::Picture;
