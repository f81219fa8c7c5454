//! A machine's check: parity, and a step beside its computing alone and its exchanges alone.

use crate::{
    drawing::{
        bars::Cell,
        canvas::Canvas,
        colour::{BLUE, GREY, ORANGE},
        legend::{Key, SPREAD},
        page::{Origin, Page},
        table::{Group, Panel, Row},
        units::{Unit, bytes, counted, ms, significant},
    },
    records::{Entry, distinct},
    schema::Doctor,
};

pub fn draw(entries: &[Entry<Doctor>]) -> Canvas {
    let origin = Origin::of(entries);
    let cases = || entries.iter().flat_map(|it| &it.parity);
    let finding = format!(
        "Equal in every bit: {} of {}. The nearer a step is to its computing alone, the more of \
         its exchanges is hidden.",
        cases().filter(|case| case.equal).count(),
        counted(cases().count(), "parity case"),
    );
    let mut page = Page::new("Check of a machine", &finding, &origin);
    let different = distinct(cases().filter(|case| !case.equal).map(|case| case.layout.as_str()));
    if !different.is_empty() {
        page.warn(&format!("BITS DIFFER under {}.", different.join(", ")));
    }
    let caveats = distinct(entries.iter().filter_map(|it| caveat(it)));
    if !caveats.is_empty() {
        page.warn(&format!(
            "Times marked \"{}\" say nothing of a cluster.",
            caveats.join("\" or \"")
        ));
    }
    page.legend([
        (Key::Solid(BLUE), "whole step"),
        (Key::Solid(GREY), "computing"),
        (Key::Solid(ORANGE), "exchanges"),
        (Key::Mark, "the two added up, as if nothing were hidden"),
        SPREAD,
    ]);
    let panel = Panel::bars("Time", "", Unit::Ms, 1.0);
    page.table(&[panel], &entries.iter().map(|it| group(it)).collect::<Vec<_>>());
    let method = "All times are measured, from a common start to the end on the slowest rank. \
                  Computing alone has local copies in place of the exchanges. The model is sized \
                  to the machine, so compare times only where it is the same.";
    let parity = distinct(entries.iter().map(|it| {
        let layouts = Vec::from_iter(it.parity.iter().map(|case| case.layout.as_str()));
        format!("{} against {}", layouts.join(", "), it.against)
    }));
    let kernels = distinct(entries.iter().flat_map(|it| &it.kernels).map(String::as_str));
    let (parity, kernels) = (parity.join("; "), kernels.join(", "));
    page.finish(&[("Method", method), ("Parity", &parity), ("Products", &kernels)], &origin)
}

/// Why its times say nothing of a cluster, if they do not.
fn caveat(check: &Doctor) -> Option<&'static str> {
    match check.gpus {
        0 => Some("on CPUs"),
        _ if check.shares_gpus() => Some("sharing a GPU"),
        _ if check.ranks.0 == 1 => Some("with no peer"),
        _ => (check.transport == "tcp").then_some("through the rendezvous"),
    }
}

fn group(check: &Doctor) -> Group {
    let bar = |time: f64, spread, colour| Cell::bar(ms(time), time, colour).spread(Some(spread));
    let (mut step, mut parts) = (bar(check.ms.0, check.spread_ms, BLUE), Vec::new());
    if let Some(exchange) = &check.exchange {
        let compute = &exchange.compute;
        let hidden = exchange.hidden.map_or("too noisy to tell how much is hidden".into(), |it| {
            format!("{:.0}% of the exchanges hidden", 100.0 * it)
        });
        step = step.mark(Some(compute.ms.0 + exchange.ms.0)).remark(hidden);
        let (sent, rate) = (bytes(exchange.sent_bytes.0), significant(exchange.gb_s.0, 3));
        let alone = bar(exchange.ms.0, exchange.spread_ms, ORANGE);
        parts = vec![
            Row::new("computing alone", [bar(compute.ms.0, compute.spread_ms, GREY)]),
            Row::new(
                "exchanges alone",
                [alone.remark(format!("a rank sends {sent} at {rate} GB/s"))],
            ),
        ];
    }
    let [rows, columns] = check.shape.map(|side| side.0);
    let verdict = if check.is_equal() { "bits equal" } else { "BITS DIFFER" };
    let details = vec![
        format!("{}, {}, {verdict}", check.backend, check.transport),
        format!("{} of {rows} × {columns}, {}", check.matrices.0, check.layout),
    ];
    let place = caveat(check).unwrap_or("with a GPU each");
    let name = format!("{} {place}", counted(check.ranks.0, "rank"));
    let rows = [Row::new("step", [step]).strong(true)].into_iter().chain(parts).collect();
    Group { name, details, rows }
}
