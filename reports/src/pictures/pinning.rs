//! What a pinned allocation costs beside an ordinary one.

use super::phrases::range;
use crate::{
    drawing::{
        bars::Cell,
        canvas::Canvas,
        colour::{BLUE, GREY},
        page::{Origin, Page},
        table::{Group, Panel, Row},
        units::{Unit, bytes, ms, ratio},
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
    let panels = [
        Panel::text("Resident memory added", ""),
        Panel::bars("Time to allocate and touch", "", Unit::Ms, 1.0),
    ];
    let mut sizes: Vec<_> = entries.iter().collect();
    sizes.sort_by(|a, b| a.bytes.0.total_cmp(&b.bytes.0));
    page.table(&panels, &sizes.into_iter().map(|it| group(it)).collect::<Vec<_>>());
    let method = "All figures are measured: each size is allocated, and every page touched.";
    page.finish(&[("Method", method)], &origin)
}

fn group(pinning: &Pinning) -> Group {
    let row = |label, resident: f64, time: f64, colour| {
        Row::new(label, [Cell::text(bytes(resident)), Cell::bar(ms(time), time, colour)])
    };
    let rows = vec![
        row("pinned", pinning.pinned_resident_bytes.0, pinning.pinned_ms.0, BLUE),
        row("ordinary", pinning.ordinary_resident_bytes.0, pinning.ordinary_ms.0, GREY),
    ];
    Group { name: bytes(pinning.bytes.0), details: Vec::new(), rows }
}
