//! A streamed step against the two things that bound it: the link, and the step without offload.

use super::phrases::range;
use crate::{
    drawing::{
        bars::Cell,
        canvas::Canvas,
        colour::{BLUE, GREY, ORANGE},
        legend::{Key, SPREAD},
        page::{Origin, Page},
        table::{Group, Panel, Row, Scale},
        units::{Unit, bytes, counted, ms, ratio, significant, times},
    },
    records::Entry,
    schema::OffloadTiming,
};

/// How far a streamed step may exceed its bound.
const TARGET: f64 = 1.2;

fn bound_ms(step: &OffloadTiming) -> f64 {
    step.link_ms.0.max(step.resident_ms.0)
}

fn meets_target(step: &OffloadTiming) -> bool {
    step.ms.0 <= TARGET * bound_ms(step)
}

pub fn draw(entries: &[Entry<OffloadTiming>]) -> Canvas {
    let origin = Origin::of(entries);
    let finding = format!(
        "A streamed step takes {} its bound: the link alone or the step without offload, \
         whichever is slower. Within the target of {TARGET}×: {} of {}.",
        range(entries.iter().filter_map(|it| ratio(it.ms.0, bound_ms(it))), |it| Unit::Times
            .show(it)),
        entries.iter().filter(|it| meets_target(it)).count(),
        counted(entries.len(), "setting"),
    );
    let mut page = Page::of_one_run("Time of a step with offload", &finding, &origin);
    page.legend([
        (Key::Solid(BLUE), "fetch, compute and write-back overlapped"),
        (Key::Solid(ORANGE), "reload, step and offload in turn"),
        (Key::Solid(GREY), "bounds"),
        (Key::Mark, "target"),
        SPREAD,
    ]);
    let panel = Panel::new("Time", "Each setting has its own scale", Scale::EachGroup, 1.0);
    page.table(&[panel], &entries.iter().map(|it| group(it)).collect::<Vec<_>>());
    let method = "All times are measured. The link alone moves the same bytes both ways at once, \
                  with nothing else running.";
    page.finish(&[("Method", method)], &origin)
}

fn group(step: &OffloadTiming) -> Group {
    let bar =
        |time: f64, colour| Cell::bar(ms(time), time, colour).mark(Some(TARGET * bound_ms(step)));
    let verdict = if meets_target(step) { "within target" } else { "MISSES the target" };
    let verdict = format!("{} the bound, {verdict}", times(step.ms.0, bound_ms(step)));
    let streamed = bar(step.ms.0, BLUE).spread(Some(step.spread_ms));
    let in_turn = format!("{} the streamed step", times(step.in_turn_ms.0, step.ms.0));
    let rate = ratio(step.moved_bytes.0 / 1e6, step.link_ms.0);
    let rate = rate.map_or(String::new(), |it| format!("{} GB/s each way", significant(it, 3)));
    let rows = vec![
        Row::new("streamed", [streamed.verdict(verdict, meets_target(step))]).strong(true),
        Row::new("in turn", [bar(step.in_turn_ms.0, ORANGE).remark(in_turn)]),
        Row::new("link alone", [bar(step.link_ms.0, GREY).remark(rate)]),
        Row::new("no offload", [bar(step.resident_ms.0, GREY)]),
    ];
    let details = vec![
        format!("{} weights, {}", step.weights, step.offload.label()),
        format!("{} moved each way", bytes(step.moved_bytes.0)),
        format!("{} of staging", bytes(step.staging_bytes.0)),
    ];
    Group { name: step.workload.clone(), details, rows }
}
