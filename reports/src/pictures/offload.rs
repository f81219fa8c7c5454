//! A step with offload, beside the same step without it and its transfers alone.

use super::phrases::range;
use crate::{
    drawing::{
        bars::Cell,
        canvas::Canvas,
        colour::{BLUE, GREY, ORANGE},
        legend::{Key, SPREAD},
        page::{Origin, Page},
        table::{Group, Panel, Row},
        units::{Unit, bytes, ms, ratio, significant, times},
    },
    records::Entry,
    schema::OffloadTiming,
};

pub fn draw(entries: &[Entry<OffloadTiming>]) -> Canvas {
    let origin = Origin::of(entries);
    let against = |base: fn(&OffloadTiming) -> f64| {
        range(entries.iter().filter_map(|it| ratio(it.ms.0, base(it))), |it| Unit::Times.show(it))
    };
    let finding = format!(
        "With offload a step takes {} as long as without, and {} as long as its transfers alone.",
        against(|it| it.resident_ms.0),
        against(|it| it.link_ms.0),
    );
    let mut page = Page::of_one_run("Time of a step with offload", &finding, &origin);
    page.legend([
        (Key::Solid(BLUE), "orthostep: transfers overlap the step"),
        (Key::Solid(GREY), "either part alone"),
        (Key::Solid(ORANGE), "reload, step and offload, one after another"),
        SPREAD,
    ]);
    let panel = Panel::bars("Time", "Shorter is better", Unit::Ms, 1.0);
    page.table(&[panel], &entries.iter().map(|it| group(it)).collect::<Vec<_>>());
    let method = "All times are measured. The transfers alone move the same bytes both ways at \
                  once, with nothing else running. They are timed apart from the step, so a step \
                  may come out a little shorter.";
    page.finish(&[("Method", method)], &origin)
}

fn group(step: &OffloadTiming) -> Group {
    let bar = |time: f64, colour| Cell::bar(ms(time), time, colour);
    let offloaded = format!("{} the time without", times(step.ms.0, step.resident_ms.0));
    let offloaded = bar(step.ms.0, BLUE).spread(Some(step.spread_ms)).remark(offloaded);
    let in_turn = format!("{} the time with overlap", times(step.in_turn_ms.0, step.ms.0));
    let rate = ratio(step.moved_bytes.0 / 1e6, step.link_ms.0);
    let rate = rate.map_or(String::new(), |it| format!("{} GB/s each way", significant(it, 3)));
    let rows = vec![
        Row::new("with offload", [offloaded]).strong(true),
        Row::new("without offload", [bar(step.resident_ms.0, GREY)]),
        Row::new("transfers alone", [bar(step.link_ms.0, GREY).remark(rate)]),
        Row::new("with no overlap", [bar(step.in_turn_ms.0, ORANGE).remark(in_turn)]),
    ];
    let details = vec![
        format!("{} weights, {}", step.weights, step.offload.label()),
        format!("{} moved each way", bytes(step.moved_bytes.0)),
        format!("{} of staging", bytes(step.staging_bytes.0)),
    ];
    Group { name: step.workload.clone(), details, rows }
}
