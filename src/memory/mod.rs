//! The optimizer's state, wherever it is kept, and the count of all that is held.

mod ledger;
mod state;
mod store;

pub use ledger::Ledger;
pub use state::State;
pub(crate) use store::Store;
