//! `orthostep doctor`

use serde_json::json;

use super::output::{Output, SUCCESS};
use super::table::Row;
use crate::lab::bench::environment;

/// Succeeds whatever it finds, even on a machine with no GPU.
pub(super) fn run(output: Output) -> u8 {
    output.table(environment::components().into_iter().map(|(component, finding)| {
        let found = finding.is_ok();
        let detail = finding.unwrap_or_else(|error| error.to_string());
        output.record(&json!({"component": component, "found": found, "detail": detail}));
        let usable = if found { "ok" } else { "no" };
        Row::default().text("component", component).text("usable", usable).text("detail", detail)
    }));
    SUCCESS
}
