//! The arithmetic contract.

use crate::support::{read_json, stored};

/// The suite holds the oracle and the backends to the current file, which may only gain entries.
#[test]
fn no_released_digest_has_changed_or_gone() {
    let released = read_json(&stored("digests.json"));
    let current = read_json(&stored("../digests.json"));
    for (problem, digest) in released["digests"].as_object().unwrap() {
        assert_eq!(&current["digests"][problem], digest, "{problem}");
    }
}
