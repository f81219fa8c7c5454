//! Whether each layout and offload mode fits the card and the host.

use super::phrases::{SIMULATED, basis, range, short_name};
use crate::{
    drawing::{
        bars::{Cell, Segment},
        canvas::{Canvas, largest},
        colour::{CYAN, Colour, GREEN, ORANGE, PALE_GREY},
        legend::Key,
        page::{Origin, Page},
        table::{Group, Panel, Row},
        units::{Unit, bytes, change, counted, percent},
    },
    records::{Entry, distinct, grouped},
    schema::{Ledger, Memory, Rank, Source},
};

const PARTS: [(&str, Colour); 3] =
    [("weights and gradients", CYAN), ("optimizer state", GREEN), ("optimizer buffers", ORANGE)];
/// A capacity further off than this many of the longest bar would leave the bars too small to read.
const FURTHEST_MARK: f64 = 4.0;

pub const LEFT_OUT: (&str, &str) = (
    "Left out",
    "Activations, CUDA contexts and NCCL's own buffers, unless the user gave them as other bytes.",
);

pub fn draw(entries: &[Entry<Memory>]) -> Canvas {
    let origin = Origin::of(entries);
    let title =
        format!("Memory of {}, by layout and offload mode", short_name(&entries[0].workload));
    let mut page = Page::new(&title, &finding(entries), &origin);

    let cards = || entries.iter().map(|it| it.device_capacity_bytes.0);
    let longest = largest(entries.iter().map(|it| card_bytes(it, Source::Forecast)));
    let is_marked = largest(cards()) <= FURTHEST_MARK * longest;
    let mut keys = Vec::from(PARTS.map(|(name, colour)| (Key::Solid(colour), name.to_owned())));
    if entries.iter().any(|it| it.other_device_bytes.0 > 0.0) {
        keys.push((Key::Solid(PALE_GREY), "other, as given".into()));
    }
    keys.extend(is_marked.then(|| (Key::Mark, format!("a card holds {}", range(cards(), bytes)))));
    page.legend(keys);

    let hosts = Vec::from_iter(entries.iter().filter_map(|it| Some(it.host_capacity_bytes?.0)));
    let host = match hosts[..] {
        [] => String::new(),
        _ => format!("of {}", range(hosts, bytes)),
    };
    let card = format!("and its share of the card's {}", range(cards(), bytes));
    let mut panels = vec![
        Panel::bars("On the fullest card", &card, Unit::Bytes, 1.0),
        Panel::text("Weights, gradients", ""),
        Panel::text("State", ""),
        Panel::text("Buffers", ""),
        Panel::text("On the fullest host", &host),
    ];
    if entries.iter().any(|it| it.fullest(Source::Measured).is_some()) {
        panels.push(Panel::text("A real optimizer", ""));
    }
    let rows = |memory: &Memory| {
        let measured =
            row(memory, Source::Measured, is_marked).filter(|_| off_forecast(memory) > 0);
        row(memory, Source::Forecast, is_marked).into_iter().chain(measured).collect()
    };
    page.table(&panels, &groups(entries, rows));

    let given = format!(
        "{}. Other bytes in use: {} on each card, {} on each host. Ranks a host: {}.",
        distinct(entries.iter().map(|it| it.types())).join("; "),
        range(entries.iter().map(|it| it.other_device_bytes.0), bytes),
        range(entries.iter().map(|it| it.other_host_bytes.0), bytes),
        range(entries.iter().map(|it| it.ranks_a_host.0 as f64), |it| Unit::Plain.show(it)),
    );
    let buffers = "All that the optimizer has on the card besides its state: staging, scratch, \
                   exchange, tables, gathered and spare. What it has on the host is pinned.";
    let notes = [("Method", &*method(entries)), ("Buffers", buffers), ("Given", &given), LEFT_OUT];
    page.finish(&notes, &origin)
}

/// A group for each layout, with the `rows` of each of its offload modes in turn.
pub fn groups(entries: &[Entry<Memory>], rows: impl Fn(&Memory) -> Vec<Row>) -> Vec<Group> {
    let types_differ = distinct(entries.iter().map(|it| it.types())).len() > 1;
    let group = |mut layout: Vec<&Memory>| {
        layout.sort_by_key(|it| it.offload);
        let (first, ranks) = (layout[0], layout[0].ranks.len());
        let hosts = ranks.div_ceil(first.ranks_a_host.0);
        let size = format!("{} on {}", counted(ranks, "rank"), counted(hosts, "host"));
        let details = [size].into_iter().chain(types_differ.then(|| first.types())).collect();
        Group {
            name: first.layout.clone(),
            details,
            rows: layout.into_iter().flat_map(&rows).collect(),
        }
    };
    let layouts = grouped(entries.iter().map(|it| &**it), |it| (it.layout.clone(), it.types()));
    layouts.into_iter().map(group).collect()
}

fn method(entries: &[Entry<Memory>]) -> String {
    let runs = entries.iter().filter(|it| it.fullest(Source::Measured).is_some());
    let kinds =
        distinct(runs.map(|it| if it.simulated == Some(true) { SIMULATED } else { "measured" }));
    if kinds.is_empty() {
        return "Every figure is a forecast, worked out from the plan. Nothing was measured."
            .into();
    }
    format!(
        "Bars are forecasts, worked out from the plan. What is marked {} comes from the ledger of \
         a real optimizer, and has a row of its own only where it differs. The driver's count of \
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
    format!("Within capacity: {fitting} of {total}. The fullest card is forecast to hold {needed}.")
}

/// In the order of [`PARTS`].
fn parts(rank: &Rank, ledger: &Ledger) -> [f64; 3] {
    [rank.model_bytes(), ledger.state_bytes.0, ledger.device_bytes() - ledger.state_bytes.0]
}

fn row(memory: &Memory, source: Source, is_marked: bool) -> Option<Row> {
    let (rank, ledger) = memory.fullest(source)?;
    let (parts, capacity) = (parts(rank, ledger), memory.device_capacity_bytes.0);
    let segments = parts.into_iter().zip(PARTS).map(|(amount, part)| Segment::new(amount, part.1));
    let card = Cell {
        segments: segments.chain([Segment::new(memory.other_device_bytes.0, PALE_GREY)]).collect(),
        ..against(card_bytes(memory, source), Some(capacity)).mark(is_marked.then_some(capacity))
    };
    let host = memory.most_pinned_bytes(source).map_or_else(Cell::default, |pinned| {
        against(pinned + memory.other_host_bytes.0, memory.host_capacity_bytes.map(|it| it.0))
    });
    let mut cells = [vec![card], parts.map(|it| Cell::text(bytes(it))).into(), vec![host]].concat();
    let mut label = memory.offload.label();
    match source {
        Source::Forecast => cells.extend(agreement(memory)),
        Source::Measured => label += &format!(", {}", basis(memory.simulated == Some(true))),
    }
    Some(Row::new(label, cells))
}

fn against(total: f64, capacity: Option<f64>) -> Cell {
    let cell = Cell::text(bytes(total));
    let Some(capacity) = capacity else { return cell };
    let over = if total > capacity { ", OVER" } else { "" };
    cell.verdict(percent(total, capacity) + over, total <= capacity)
}

fn off_forecast(memory: &Memory) -> usize {
    memory.ranks.iter().filter(|it| it.measured.as_ref().is_some_and(|m| *m != it.forecast)).count()
}

/// Whether every measured rank's ledger is its forecast, and what the driver says of the fullest.
fn agreement(memory: &Memory) -> Option<Cell> {
    let (fullest, ledger) = memory.fullest(Source::Measured)?;
    let measured = memory.ranks.iter().filter(|rank| rank.measured.is_some()).count();
    let basis = basis(memory.simulated == Some(true));
    let mut remark = match off_forecast(memory) {
        0 if measured == memory.ranks.len() => format!("{basis}: as forecast"),
        0 => format!("{basis}: {} as forecast", counted(measured, "rank")),
        differing => format!("{} off forecast", counted(differing, "rank")),
    };
    if let Some(driver) = fullest.driver_bytes {
        remark += &format!(", driver {}", change(ledger.device_bytes(), driver.0));
    }
    Some(Cell::default().verdict(remark, off_forecast(memory) == 0))
}
