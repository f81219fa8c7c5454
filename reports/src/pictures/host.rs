//! Resident host memory after each phase, with and without offload.

use super::phrases::{SIMULATED, range};
use crate::{
    drawing::{
        bars::Cell,
        canvas::{Canvas, largest},
        colour::{BLUE, GREY, ORANGE},
        legend::Key,
        page::{Origin, Page},
        table::{Group, Panel, Row, Scale},
        units::{Unit, bytes, counted},
    },
    records::Entry,
    schema::{Host, Phase},
};

const RATIO_LIMIT: f64 = 1.1;

pub fn draw(entries: &[Entry<Host>]) -> Canvas {
    let origin = Origin::of(entries);
    let over = entries.iter().filter(|it| it.ratio > RATIO_LIMIT).count();
    let finding = format!(
        "Offload adds {} the pinned bytes to resident memory. The limit is {RATIO_LIMIT}×.",
        range(entries.iter().map(|it| it.ratio), |it| Unit::Times.show(it))
    );
    let mut page = Page::of_one_run("Resident host memory, phase by phase", &finding, &origin);
    if over > 0 {
        page.warn(&format!("OVER THE LIMIT: {over} of {}.", counted(entries.len(), "workload")));
    }
    page.legend([
        (Key::Solid(GREY), "without offload"),
        (Key::Solid(BLUE), "with offload"),
        (Key::Solid(ORANGE), "growth that offload adds"),
        (Key::Mark, "pinned bytes"),
    ]);
    // Both sides on one scale, or their lengths could not be compared.
    let phases = entries.iter().flat_map(|it| &it.phases);
    let high = largest(phases.map(|it| it.resident_bytes.0.max(it.offloaded_bytes.0)));
    let (resident, added) = (Scale::Fixed(Unit::Bytes, high), Scale::Shared(Unit::Bytes));
    let panels = [
        Panel::new("Without offload", "Resident, summed over ranks", resident, 1.0),
        Panel::new("With offload", "Resident, summed over ranks", resident, 1.0),
        Panel::new("Added by offload", "Growth with it, less growth without", added, 1.0),
    ];
    page.table(&panels, &entries.iter().map(|it| group(it)).collect::<Vec<_>>());
    let method = "Resident memory is read after each phase, once without offload and once with it. \
                  Growth is counted from the first phase. The ratio is the growth that offload \
                  adds, over the pinned bytes.";
    page.finish(&[("Method", method)], &origin)
}

fn group(host: &Host) -> Group {
    let excess = |phase: &Phase| phase.offloaded_bytes.0 - phase.resident_bytes.0;
    let row = |phase: &Phase| {
        let bar = |amount, colour| Cell::bar(bytes(amount), amount, colour);
        let added = bar(excess(phase) - excess(&host.phases[0]), ORANGE);
        let sides = [bar(phase.resident_bytes.0, GREY), bar(phase.offloaded_bytes.0, BLUE)];
        Row::new(&phase.phase, [&sides[..], &[added.mark(Some(host.pinned_bytes.0))]].concat())
    };
    let verdict = if host.ratio > RATIO_LIMIT { "OVER the limit" } else { "within the limit" };
    let details = vec![
        format!("{}, {} pinned", counted(host.ranks.0, "rank"), bytes(host.pinned_bytes.0)),
        format!("ratio {}, {verdict}", Unit::Times.show(host.ratio)),
        if host.simulated == Some(true) { SIMULATED } else { "measured" }.into(),
    ];
    Group { name: host.workload.clone(), details, rows: host.phases.iter().map(row).collect() }
}
