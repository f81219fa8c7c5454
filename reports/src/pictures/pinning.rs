//! What a pinned allocation costs beside an ordinary one.

use super::phrases::range;
use crate::{
    drawing::{
        bars::Cell,
        canvas::Canvas,
        colour::{BLUE, GREY},
        legend::Key,
        page::{Origin, Page},
        table::{Group, Panel, Row, Scale},
        units::{Unit, bytes, ms, ratio, times},
    },
    records::Entry,
    schema::Pinning,
};

pub fn draw(entries: &[Entry<Pinning>]) -> Canvas {
    let origin = Origin::of(entries);
    let ratios = |of: fn(&Pinning) -> Option<f64>| {
        range(entries.iter().filter_map(|it| of(it)), |it| Unit::Times.show(it))
    };
    let finding = format!(
        "A pinned allocation makes {} its size resident, and takes {} as long as an ordinary one.",
        ratios(|it| ratio(it.pinned_resident_bytes.0, it.bytes.0)),
        ratios(|it| ratio(it.pinned_ms.0, it.ordinary_ms.0)),
    );
    let mut page = Page::of_one_run("Pinned against ordinary allocation", &finding, &origin);
    let keys = [(Key::Solid(BLUE), "pinned"), (Key::Solid(GREY), "ordinary")];
    page.legend(keys.into_iter().chain([(Key::Mark, "size asked for")]));
    let panels = [
        Panel::new("Resident memory added", "", Scale::Shared(Unit::Bytes), 1.0),
        Panel::new("Time to allocate and touch", "", Scale::Shared(Unit::Ms), 1.0),
    ];
    let mut sizes: Vec<_> = entries.iter().collect();
    sizes.sort_by(|a, b| a.bytes.0.total_cmp(&b.bytes.0));
    page.table(&panels, &sizes.into_iter().map(|it| group(it)).collect::<Vec<_>>());
    let method = "All figures are measured: each size is allocated, and every page touched.";
    page.finish(&[("Method", method)], &origin)
}

fn group(pinning: &Pinning) -> Group {
    let asked = pinning.bytes.0;
    let row = |label, resident: f64, time: f64, colour| {
        let memory = Cell::bar(bytes(resident), resident, colour).mark(Some(asked));
        Row::new(label, [memory.remark(times(resident, asked)), Cell::bar(ms(time), time, colour)])
    };
    let rows = vec![
        row("pinned", pinning.pinned_resident_bytes.0, pinning.pinned_ms.0, BLUE),
        row("ordinary", pinning.ordinary_resident_bytes.0, pinning.ordinary_ms.0, GREY),
    ];
    Group { name: bytes(asked), details: Vec::new(), rows }
}
