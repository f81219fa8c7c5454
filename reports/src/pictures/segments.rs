//! The cost of registering a pool that has nothing new, as the pool grows.

use super::phrases::range;
use crate::{
    drawing::{
        bars::Cell,
        canvas::Canvas,
        colour::{BLUE, GREY},
        page::{Origin, Page},
        table::{Group, Panel, Row},
        units::{Unit, counted},
    },
    records::Entry,
    schema::Segments,
};

pub fn draw(entries: &[Entry<Segments>]) -> Canvas {
    let origin = Origin::of(entries);
    let over = |of: fn(&Segments) -> f64, unit: Unit| {
        range(entries.iter().map(|it| of(it)), |it| unit.show(it))
    };
    let finding = format!(
        "With {} segments in the pool, a call takes {} with a cursor, and {} with a full snapshot.",
        over(|it| it.segments.0 as f64, Unit::Plain),
        over(|it| it.cursor_ns.0, Unit::Ns),
        over(|it| it.snapshot_ns.0, Unit::Ns),
    );
    let mut page = Page::of_one_run("Registering segments when none is new", &finding, &origin);
    let mut pools = Vec::from_iter(entries);
    pools.sort_by_key(|it| (it.setting(), it.segments));
    let panel = Panel::bars("Time of one call", "Shorter is better", Unit::Ns, 1.0);
    page.table(&[panel], &pools.into_iter().map(|it| group(it)).collect::<Vec<_>>());
    let iterations = over(|it| it.iterations.0 as f64, Unit::Plain);
    let method = format!("All times are measured, over {iterations} calls at each count.");
    page.finish(&[("Method", &method)], &origin)
}

fn group(pool: &Segments) -> Group {
    let row = |name, ns: f64, colour| Row::new(name, [Cell::bar(Unit::Ns.show(ns), ns, colour)]);
    let rows = vec![
        row("cursor (orthostep)", pool.cursor_ns.0, BLUE),
        row("full snapshot", pool.snapshot_ns.0, GREY),
    ];
    Group { name: counted(pool.segments.0, "segment"), details: vec![pool.setting()], rows }
}
