//! How evenly a layout spreads memory over its ranks, and what the optimizer's buffers are for.

use super::{
    memory::{LEFT_OUT, groups},
    phrases::{range, short_name},
};
use crate::{
    drawing::{
        bars::{Cell, Segment},
        canvas::{Canvas, largest},
        colour::SERIES,
        legend::Key,
        page::{Origin, Page},
        table::{Panel, Row},
        units::{Unit, bytes, ratio},
    },
    records::Entry,
    schema::{Memory, PURPOSES, Rank, Source},
};

/// The purposes from here on are the buffers, whose bars are often too short to see.
const FIRST_BUFFER: usize = 3;

fn total(rank: &Rank) -> f64 {
    rank.device_bytes(&rank.forecast)
}

fn purposes(rank: &Rank) -> Vec<f64> {
    rank.by_purpose(&rank.forecast).collect()
}

pub fn draw(entries: &[Entry<Memory>]) -> Canvas {
    let origin = Origin::of(entries);
    let imbalance = entries.iter().filter_map(|memory| {
        let totals = || memory.ranks.iter().map(total);
        ratio(largest(totals()) * memory.ranks.len() as f64, totals().sum())
    });
    let imbalance = range(imbalance, |it| Unit::Times.show(it));
    let title = format!("Memory of {}, by rank and purpose", short_name(&entries[0].workload));
    let finding =
        format!("The fullest rank is forecast to hold {imbalance} the mean of its layout.");
    let mut page = Page::new(&title, &finding, &origin);

    let ranks = || entries.iter().flat_map(|it| &it.ranks);
    let used = (0..PURPOSES.len()).filter(|&it| ranks().any(|rank| purposes(rank)[it] > 0.0));
    let mut used = Vec::from_iter(used);
    page.legend(used.iter().map(|&it| (Key::Solid(SERIES[it]), PURPOSES[it])));
    used.retain(|&it| it >= FIRST_BUFFER);
    let mut panels = vec![Panel::bars("On its card", "", Unit::Bytes, 1.0)];
    panels.extend(used.iter().map(|&it| Panel::text(PURPOSES[it], "")));
    panels.push(Panel::text("Pinned a host", ""));
    page.table(&panels, &groups(entries, |memory| rows(memory, &used)));
    let method = "Every figure is a forecast. Where the ranks' totals differ in the digits shown, \
                  the fullest and the emptiest have a row each.";
    page.finish(&[("Method", method), LEFT_OUT], &origin)
}

fn rows(memory: &Memory, buffers: &[usize]) -> Vec<Row> {
    let row = |rank: &Rank, which: String| {
        let purposes = purposes(rank);
        let segments = purposes.iter().zip(SERIES).map(|(&it, colour)| Segment::new(it, colour));
        let mut cells = vec![Cell::stack(bytes(total(rank)), segments)];
        cells.extend(buffers.iter().map(|&it| Cell::text(bytes(purposes[it]))));
        Row::new(format!("{}: {which}", memory.offload.label()), cells)
    };
    let fullest = memory.fullest(Source::Forecast).map_or(&memory.ranks[0], |it| it.0);
    let emptiest = memory.ranks.iter().min_by(|a, b| total(a).total_cmp(&total(b)));
    let mut rows = match emptiest.filter(|it| bytes(total(it)) != bytes(total(fullest))) {
        Some(emptiest) => [fullest, emptiest].map(|it| row(it, format!("rank {}", it.rank))).into(),
        None => vec![row(fullest, "each rank".into())],
    };
    let pinned = range(memory.pinned_by_host(Source::Forecast).flatten(), bytes);
    rows[0].cells.push(Cell::default().remark(pinned));
    rows
}
