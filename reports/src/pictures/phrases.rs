//! Wording that several pictures share.

use crate::drawing::{canvas::min_max, font::BODY, units::significant};

pub const SIMULATED: &str = "simulated (ranks sharing a GPU)";

pub const SHARE_OF_FLOOR: &str = "Of the floor's speed";
pub const FLOOR: &str = "Worked out, not measured: the time of the fewest operations or of the \
                         fewest bytes, whichever is longer, at an H100's sustained rates. A card \
                         may beat those by a little.";

pub const TIED: &str = "Distances within 2% or 0.001 of each other are as good as tied.";

/// As [`TIED`] says. Records have four digits, so they cannot tell smaller distances apart.
pub fn are_tied(best: f64, other: f64) -> bool {
    other - best <= (0.02 * best).max(0.001)
}

/// A distance from the polar factor.
pub fn distance(value: f64) -> String {
    significant(value, 3)
}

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
