//! Memory by purpose for each layout and offload mode, against what the card and the host hold.

use super::phrases::{SIMULATED, basis, range, short_name};
use crate::{
    drawing::{
        bars::{Cell, Segment},
        canvas::{Canvas, largest},
        colour::{self, Colour, PALE_GREY},
        legend::Key,
        page::{Origin, Page},
        table::{Group, Panel, Row, Scale},
        units::{Unit, bytes, change, counted, percent},
    },
    records::{Entry, distinct, grouped},
    schema::{Ledger, Memory, PURPOSES, Rank, Source},
};

pub const PINNED: Colour = colour::BLUE;
const IN_USE: Colour = Colour(0x4a, 0x55, 0x63);

pub const LEFT_OUT: (&str, &str) = (
    "Left out",
    "Activations, CUDA contexts and NCCL's own buffers, except as far as the other bytes in use, \
     which the user gives, hold them.",
);

pub fn draw(entries: &[Entry<Memory>]) -> Canvas {
    let origin = Origin::of(entries);
    let title =
        format!("Memory of {}, by layout and offload mode", short_name(&entries[0].workload));
    let mut page = Page::new(&title, &finding(entries), &origin);

    let mut keys = vec![(Key::Mark, "capacity")];
    if entries.iter().any(|it| it.other_device_bytes.0 + it.other_host_bytes.0 > 0.0) {
        keys.push((Key::Solid(PALE_GREY), "other, as given"));
    }
    keys.push((Key::Solid(IN_USE), "model and optimizer"));
    page.legend(keys.into_iter().chain(purpose_keys(entries)));

    let cards = entries.iter().map(|it| it.device_capacity_bytes.0);
    let hosts = entries.iter().filter_map(|it| Some(it.host_capacity_bytes?.0));
    let up_to = |capacity: f64| match capacity {
        0.0 => Scale::Shared(Unit::Bytes),
        _ => Scale::UpTo(Unit::Bytes, 1.5 * capacity),
    };
    let card = format!("Capacity {}", range(cards.clone(), bytes));
    let host = match hosts.clone().next() {
        Some(_) => format!("Capacity {}", range(hosts.clone(), bytes)),
        None => "No capacity given".into(),
    };
    let purposes = "Without other bytes. A scale for each layout";
    let panels = [
        Panel::new("Fullest card", &card, up_to(largest(cards)), 1.0),
        Panel::new("What it holds", purposes, Scale::EachGroup, 2.6),
        Panel::new("Fullest host", &host, up_to(largest(hosts)), 0.9),
    ];
    let groups: Vec<_> = by_layout(entries).iter().map(|layout| group(layout)).collect();
    page.table(&panels, &groups);

    let given = format!(
        "Other bytes in use: {} on each card, {} on each host. Ranks a host: {}, filled in order. \
         A percentage is of the capacity.",
        range(entries.iter().map(|it| it.other_device_bytes.0), bytes),
        range(entries.iter().map(|it| it.other_host_bytes.0), bytes),
        range(entries.iter().map(|it| it.ranks_a_host.0 as f64), |it| Unit::Plain.show(it)),
    );
    page.finish(&[("Method", &method(entries)), ("Given", &given), LEFT_OUT], &origin)
}

/// Records that differ only in their offload mode, in the order of the modes.
pub fn by_layout<'a>(entries: &'a [Entry<Memory>]) -> Vec<Vec<&'a Memory>> {
    let mut layouts = grouped(entries.iter().map(|it| &**it), |it| (it.layout.clone(), it.types()));
    layouts.iter_mut().for_each(|layout| layout.sort_by_key(|it| it.offload));
    layouts
}

pub fn purpose_keys(entries: &[Entry<Memory>]) -> Vec<(Key, &'static str)> {
    let mut used = [false; PURPOSES.len()];
    for rank in entries.iter().flat_map(|it| &it.ranks) {
        for ledger in rank.measured.iter().chain([&rank.forecast]) {
            used.iter_mut().zip(rank.by_purpose(ledger)).for_each(|(it, bytes)| *it |= bytes > 0.0);
        }
    }
    let keys = colour::SERIES.map(Key::Solid).into_iter().zip(PURPOSES).zip(used);
    let keys = keys.filter_map(|(key, used)| used.then_some(key));
    keys.chain([(Key::Solid(PINNED), "pinned")]).collect()
}

pub fn method(entries: &[Entry<Memory>]) -> String {
    let has_run = |it: &&Entry<Memory>| {
        it.ranks.iter().any(|rank| rank.measured.is_some() || rank.driver_bytes.is_some())
    };
    let runs = entries.iter().filter(has_run).map(|it| it.simulated == Some(true));
    let kinds = distinct(runs.map(|simulated| if simulated { SIMULATED } else { "measured" }));
    if kinds.is_empty() {
        return "Every figure is a forecast, worked out from the plan. Nothing was measured."
            .into();
    }
    format!(
        "Forecasts are worked out from the plan. What is marked {} comes from the ledger of a \
         real optimizer, with weights and gradients added as forecast. The driver's own count of \
         the optimizer's device memory is set against that ledger. It also has the page tables for \
         pinned memory, which take 1/512 of that.",
        kinds.join(" or ")
    )
}

fn card_bytes(memory: &Memory, source: Source) -> f64 {
    let fullest = memory.fullest(source).map_or(0.0, |(rank, ledger)| rank.device_bytes(ledger));
    fullest + memory.other_device_bytes.0
}

fn fits(memory: &Memory) -> bool {
    [Source::Forecast, Source::Measured].into_iter().all(|source| {
        let on_host = memory.most_pinned_bytes(source).unwrap_or(0.0) + memory.other_host_bytes.0;
        card_bytes(memory, source) <= memory.device_capacity_bytes.0
            && memory.host_capacity_bytes.is_none_or(|capacity| on_host <= capacity.0)
    })
}

fn finding(entries: &[Entry<Memory>]) -> String {
    let needed = range(entries.iter().map(|it| card_bytes(it, Source::Forecast)), bytes);
    let fitting = entries.iter().filter(|it| fits(it)).count();
    let total = counted(entries.len(), "setting");
    format!("The fullest card is forecast to hold {needed}. Within capacity: {fitting} of {total}.")
}

fn group(layout: &[&Memory]) -> Group {
    let first = layout[0];
    let hosts = first.ranks.len().div_ceil(first.ranks_a_host.0);
    let mut details =
        vec![format!("{} on {}", counted(first.ranks.len(), "rank"), counted(hosts, "host"))];
    details.extend(first.types().split(", ").map(String::from));
    let rows = layout.iter().flat_map(|it| [row(it, Source::Forecast), row(it, Source::Measured)]);
    Group { name: first.layout.clone(), details, rows: rows.flatten().collect() }
}

fn row(memory: &Memory, source: Source) -> Option<Row> {
    let (rank, ledger) = memory.fullest(source)?;
    let mut purposes = by_purpose(rank, ledger);
    let label = match source {
        Source::Forecast => format!("{}: forecast", memory.offload.label()),
        Source::Measured => {
            purposes = agreement(memory, rank, purposes);
            format!("{}: {}", memory.offload.label(), basis(memory.simulated == Some(true)))
        }
    };
    let card = against(
        Segment::new(rank.device_bytes(ledger), IN_USE),
        memory.other_device_bytes.0,
        Some(memory.device_capacity_bytes.0),
    );
    let host = memory.most_pinned_bytes(source).map_or_else(Cell::default, |pinned| {
        let capacity = memory.host_capacity_bytes.map(|bytes| bytes.0);
        against(Segment::new(pinned, PINNED), memory.other_host_bytes.0, capacity)
    });
    Some(Row::new(label, [card, purposes, host]))
}

fn against(ours: Segment, other_bytes: f64, capacity_bytes: Option<f64>) -> Cell {
    let total = ours.amount + other_bytes;
    let cell = Cell::stack(bytes(total), [Segment::new(other_bytes, PALE_GREY), ours]);
    let Some(capacity) = capacity_bytes else { return cell };
    let over = if total > capacity { ", OVER" } else { "" };
    cell.mark(Some(capacity)).verdict(percent(total, capacity) + over, total <= capacity)
}

fn by_purpose(rank: &Rank, ledger: &Ledger) -> Cell {
    let segment = |((amount, colour), purpose)| Segment {
        labels: vec![format!("{purpose} {}", bytes(amount)), bytes(amount)],
        ..Segment::new(amount, colour)
    };
    let segments = rank.by_purpose(ledger).zip(colour::SERIES).zip(PURPOSES).map(segment);
    Cell::stack(bytes(rank.device_bytes(ledger)), segments)
}

/// Whether every measured rank's ledger is its forecast, and what the driver says of the fullest.
fn agreement(memory: &Memory, fullest: &Rank, cell: Cell) -> Cell {
    let measured = || memory.ranks.iter().filter(|rank| rank.measured.is_some());
    let differing = measured().filter(|it| it.measured.as_ref() != Some(&it.forecast)).count();
    let mut remark = match (differing, measured().count()) {
        (0, count) if count == memory.ranks.len() => "as forecast".into(),
        (0, count) => format!("as forecast ({})", counted(count, "rank")),
        _ => format!("{} off forecast", counted(differing, "rank")),
    };
    if let (Some(driver), Some(ledger)) = (fullest.driver_bytes, &fullest.measured) {
        remark += &format!(", driver {}", change(ledger.device_bytes(), driver.0));
    }
    cell.verdict(remark, differing == 0)
}
