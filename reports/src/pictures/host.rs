//! Resident host memory after each phase, with and without offload.

use super::phrases::{SIMULATED, range};
use crate::{
    drawing::{
        bars::{Cell, Segment},
        canvas::Canvas,
        colour::{BLUE, GREY},
        legend::Key,
        page::{Origin, Page},
        table::{Group, Panel, Row},
        units::{Unit, bytes, counted},
    },
    records::Entry,
    schema::{Host, Phase},
};

pub fn draw(entries: &[Entry<Host>]) -> Canvas {
    let origin = Origin::of(entries);
    let finding = format!(
        "Offload adds {} the pinned bytes to resident memory. At 1× it would cost nothing beyond \
         the bytes that it pins.",
        range(entries.iter().map(|it| it.ratio), |it| Unit::Times.show(it))
    );
    let mut page = Page::of_one_run("Resident host memory, phase by phase", &finding, &origin);
    page.legend([(Key::Solid(GREY), "without offload"), (Key::Solid(BLUE), "added by offload")]);
    let panels = [
        Panel::bars("With offload", "Summed over ranks", Unit::Bytes, 1.0),
        Panel::text("Without", ""),
        Panel::text("Added", ""),
    ];
    page.table(&panels, &entries.iter().map(|it| group(it)).collect::<Vec<_>>());
    let method = "Resident memory is read after each phase, once without offload and once with it. \
                  The ratio is the growth from the first phase that offload adds, over the pinned \
                  bytes.";
    page.finish(&[("Method", method)], &origin)
}

fn group(host: &Host) -> Group {
    let row = |phase: &Phase| {
        let (without, with) = (phase.resident_bytes.0, phase.offloaded_bytes.0);
        let shared = without.min(with);
        let bar = [Segment::new(shared, GREY), Segment::new(with - shared, BLUE)];
        let [without, added] = [without, with - without].map(|it| Cell::text(bytes(it)));
        Row::new(&phase.phase, [Cell::stack(bytes(with), bar), without, added])
    };
    let details = vec![
        format!("{}, {} pinned", counted(host.ranks.0, "rank"), bytes(host.pinned_bytes.0)),
        format!("offload adds {} that", Unit::Times.show(host.ratio)),
        if host.simulated == Some(true) { SIMULATED } else { "measured" }.into(),
    ];
    Group { name: host.workload.clone(), details, rows: host.phases.iter().map(row).collect() }
}
