//! The optimizer's state, wherever it is kept, and the count of all that is held.

mod ledger;
mod store;

pub use ledger::Ledger;
pub use store::State;
pub(crate) use store::Store;
