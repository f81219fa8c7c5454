//! Runs a problem on all the ranks of a layout, as threads or as processes.

mod backend;
mod client;
mod config;
mod every_rank;
mod frame;
mod lobby;
mod process;
mod rank_env;
mod rendezvous;
mod runner;
mod spawn;
mod threads;
mod wholes;
mod worker;

pub(crate) use backend::{Backend, TransportKind};
pub(crate) use config::RankConfig;
pub(crate) use process::RankProcess;
pub use runner::RankRunner;
pub(crate) use threads::{local_transports, on_each_rank};
