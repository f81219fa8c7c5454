//! One file for each kind of picture.

mod catalogue;
pub mod compare;
mod doctor;
mod figures;
mod host;
mod layout;
mod memory;
mod offload;
mod parity;
mod peers;
mod phrases;
mod picture;
mod pinning;
mod quality;
mod ranks;
mod segments;
mod timeline;
mod training;

pub use catalogue::of;
pub use picture::Picture;
