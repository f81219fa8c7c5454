//! For trainers that keep only a shard of each weight: a [`Gatherer`] puts a whole weight together for
//! as long as it is used, and a [`Reducer`] takes whole gradients back to shards.
//!
//! Both are collective. Every rank makes the same calls in the same order, also relative to the steps
//! of an optimizer on the same transport. `examples/sharded_loop.rs` is a whole loop.

mod gatherer;
mod paths;
mod reducer;
mod storage;
mod user;

pub use gatherer::{Gatherer, Lifetime};
pub use reducer::{Reducer, Reduction};
pub use user::{Gathered, Pending};
