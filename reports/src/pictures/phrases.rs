//! Wording that several pictures share.

use crate::drawing::{canvas::min_max, font::BODY};

pub const SIMULATED: &str = "simulated (ranks sharing a GPU)";

/// A name, short enough to leave room for the sentence around it.
pub fn short_name(name: &str) -> String {
    BODY.shorten(name, 320.0)
}

/// The label of a figure that comes from a run, as opposed to a forecast.
pub fn basis(simulated: bool) -> &'static str {
    if simulated { "simulated" } else { "measured" }
}

/// "a", or "a to b", for the least and greatest of `values`.
pub fn range(values: impl IntoIterator<Item = f64>, show: impl Fn(f64) -> String) -> String {
    match min_max(values).map(|(least, most)| (show(least), show(most))) {
        None => "n/a".into(),
        Some((least, most)) if least == most => least,
        Some((least, most)) => format!("{least} to {most}"),
    }
}
