//! What users stored with a release opens, whole, in this one.
//!
//! These tests use only the public API and the built command, as a user's program would.
#![cfg(feature = "cli")]

mod checkpoints;
mod digests;
mod launches;
mod record_fields;
mod records;
mod support;
