//! Memory of every rank and every host, which shows whether a layout spreads it evenly.

use super::{
    memory::{LEFT_OUT, PINNED, by_layout, method, purpose_keys},
    phrases::{basis, range, short_name},
};
use crate::{
    drawing::{
        axis::Axis,
        canvas::{Align, Area, Canvas, columns, largest},
        colour::{Colour, SERIES, TEXT},
        font::{BODY, SMALL},
        legend::Key,
        page::{CONTENT_X, Origin, Page},
        plot::{Plot, X_AXIS_HEIGHT},
        units::{Unit, bytes, counted, ratio},
    },
    records::{Entry, distinct},
    schema::{Memory, Source},
};

const DEVICE_HEIGHT: f64 = 104.0;
const HOST_HEIGHT: f64 = 48.0;
/// As many as have two pixels each in the narrowest plot.
const MAX_COLUMNS: usize = 168;
const DIAMOND: usize = 3;

/// One rank or host.
struct Column {
    stack: Vec<f64>,
    ledger: Option<f64>,
    driver: Option<f64>,
}

impl Column {
    fn total(&self) -> f64 {
        self.stack.iter().sum()
    }

    fn max_amount(&self) -> f64 {
        largest([self.total()].into_iter().chain(self.ledger).chain(self.driver))
    }
}

fn ranks(memory: &Memory) -> Vec<Column> {
    (memory.ranks.iter())
        .map(|rank| Column {
            stack: rank.by_purpose(&rank.forecast).collect(),
            ledger: rank.measured.as_ref().map(|ledger| rank.device_bytes(ledger)),
            driver: rank.driver_bytes.map(|bytes| rank.model_bytes() + bytes.0),
        })
        .collect()
}

fn hosts(memory: &Memory) -> Vec<Column> {
    (memory.pinned_by_host(Source::Forecast).zip(memory.pinned_by_host(Source::Measured)))
        .map(|(forecast, ledger)| Column { stack: Vec::from_iter(forecast), ledger, driver: None })
        .collect()
}

pub fn draw(entries: &[Entry<Memory>]) -> Canvas {
    let origin = Origin::of(entries);
    let imbalance = entries.iter().filter_map(|memory| {
        let totals: Vec<_> = ranks(memory).iter().map(Column::total).collect();
        ratio(largest(totals.iter().copied()) * totals.len() as f64, totals.iter().sum())
    });
    let imbalance = range(imbalance, |it| Unit::Times.show(it));
    let title = format!("Memory of {}, rank by rank", short_name(&entries[0].workload));
    let finding =
        format!("The fullest rank is forecast to hold {imbalance} the mean of its layout.");
    let mut page = Page::new(&title, &finding, &origin);

    let mut keys = purpose_keys(entries);
    let all_ranks = || entries.iter().flat_map(|it| &it.ranks);
    if all_ranks().any(|rank| rank.measured.is_some()) {
        keys.push((Key::Line(TEXT), "a real optimizer's ledger"));
    }
    if all_ranks().any(|rank| rank.driver_bytes.is_some()) {
        keys.push((Key::Marker(DIAMOND, TEXT), "the driver's count"));
    }
    page.legend(keys);

    let mut modes = distinct(entries.iter().map(|it| it.offload));
    modes.sort();
    let places = columns(CONTENT_X, modes.len(), 30.0);
    for layout in by_layout(entries) {
        let first = layout[0];
        let size = counted(first.ranks.len(), "rank");
        page.section(&format!("{}: {size}, {}", short_name(&first.layout), first.types()), "");
        let reach = |of: fn(&Memory) -> Vec<Column>| {
            largest(layout.iter().flat_map(|it| of(it)).map(|column| column.max_amount()))
        };
        let highs = [reach(ranks), reach(hosts)];
        let bottoms = layout.iter().map(|memory| {
            let place = places[modes.partition_point(|&mode| mode < memory.offload)];
            setting(&mut page.canvas, memory, place, page.y, highs)
        });
        page.y = largest(bottoms) + 8.0;
    }
    let reading = format!(
        "Columns are forecasts. Each layout has its own scale, and other bytes in use are not \
         drawn. Beyond {MAX_COLUMNS} ranks, a column shows the fullest of the neighbours that \
         share it."
    );
    page.finish(&[("Method", &method(entries)), ("", &reading), LEFT_OUT], &origin)
}

/// One offload mode of one layout. Returns where it ends.
fn setting(
    canvas: &mut Canvas,
    memory: &Memory,
    x_range: [f64; 2],
    top: f64,
    highs: [f64; 2],
) -> f64 {
    let (ranks, hosts) = (ranks(memory), hosts(memory));
    let totals = |columns: &[Column]| range(columns.iter().map(Column::total), bytes);
    let caption = format!("{}: {} a card", memory.offload.label(), totals(&ranks));
    canvas.text(x_range, top + 6.0, Align::Left, BODY, &caption);
    let mut name = "rank".to_owned();
    if ranks.iter().any(|rank| rank.ledger.or(rank.driver).is_some()) {
        name += &format!(" (marks are {})", basis(memory.simulated == Some(true)));
    }
    let area = Area::new(x_range, [top + 28.0, top + 28.0 + DEVICE_HEIGHT]);
    chart(canvas, area, &ranks, &SERIES, highs[0], &name);
    let top = area.bottom + X_AXIS_HEIGHT + 10.0;
    if hosts.iter().all(|host| host.max_amount() == 0.0) {
        canvas.text(x_range, top, Align::Left, SMALL, "nothing pinned");
        return top + 10.0;
    }
    canvas.text(x_range, top, Align::Left, BODY, &format!("pinned: {} a host", totals(&hosts)));
    if hosts.len() == 1 && hosts[0].ledger.is_none_or(|ledger| ledger == hosts[0].total()) {
        return top + 10.0;
    }
    let area = Area::new(x_range, [top + 20.0, top + 20.0 + HOST_HEIGHT]);
    chart(canvas, area, &hosts, &[PINNED], highs[1], "host");
    area.bottom + X_AXIS_HEIGHT
}

fn chart(
    canvas: &mut Canvas,
    outer: Area,
    columns: &[Column],
    colours: &[Colour],
    high: f64,
    name: &str,
) {
    let axes = (Axis::whole(0, columns.len() - 1), Axis::linear(high * 1.06, Unit::Bytes));
    let plot = Plot::new(canvas, outer, axes, name);
    let sharing = columns.len().div_ceil(MAX_COLUMNS);
    let half = if columns.len() <= 64 { 0.4 } else { 0.5 };
    let y = |bytes| plot.place((0.0, bytes)).1;
    for (place, shared) in columns.chunks(sharing).enumerate() {
        let first = (place * sharing) as f64;
        let last = first + (shared.len() - 1) as f64;
        let [left, right] = [first - half, last + half].map(|index| plot.place((index, 0.0)).0);
        let middle = (left + right) / 2.0;
        let x_range = [left.max(middle - 40.0), right.min(middle + 40.0)];
        let fullest = shared.iter().max_by(|a, b| a.total().total_cmp(&b.total()));
        let mut sum = 0.0;
        for (bytes, &colour) in fullest.iter().flat_map(|it| &it.stack).zip(colours) {
            canvas.fill(Area::new(x_range, [y(sum + bytes), y(sum)]), colour);
            sum += bytes;
        }
        if let Some(ledger) = shared.iter().filter_map(|it| it.ledger).reduce(f64::max) {
            canvas.fill(Area::new(x_range, [y(ledger) - 1.0, y(ledger) + 1.0]), TEXT);
        }
        if let Some(driver) = shared.iter().filter_map(|it| it.driver).reduce(f64::max) {
            canvas.marker((middle, y(driver)), DIAMOND, TEXT);
        }
    }
}
