//! The cost of registering a pool that has nothing new, as the pool grows.

use super::phrases::range;
use crate::{
    drawing::{
        axis::Axis,
        canvas::{Align, Area, Canvas},
        colour::{BLUE, Colour, ORANGE},
        font::SMALL,
        legend::Key,
        page::{CONTENT_X, Origin, Page},
        plot::{Plot, X_AXIS_HEIGHT},
        units::Unit,
    },
    records::{Entry, grouped},
    schema::Segments,
};

struct Way {
    name: &'static str,
    colour: Colour,
    ns: fn(&Segments) -> f64,
    /// Labels go on opposite sides, so that they stay apart where the curves meet.
    label_offset: f64,
}

const WAYS: [Way; 2] = [
    Way { name: "cursor (orthostep)", colour: BLUE, ns: |it| it.cursor_ns.0, label_offset: 17.0 },
    Way { name: "full snapshot", colour: ORANGE, ns: |it| it.snapshot_ns.0, label_offset: -17.0 },
];

pub fn draw(entries: &[Entry<Segments>]) -> Canvas {
    let origin = Origin::of(entries);
    let over = |of: fn(&Segments) -> f64, unit: Unit| {
        range(entries.iter().map(|it| of(it)), |it| unit.show(it))
    };
    let finding = format!(
        "With {} segments in the pool, a call takes {} with a cursor, and {} with a full snapshot.",
        over(|it| it.segments.0 as f64, Unit::Plain),
        over(WAYS[0].ns, Unit::Ns),
        over(WAYS[1].ns, Unit::Ns),
    );
    let title = "Registering segments when none is new";
    let mut page = Page::of_one_run(title, &finding, &origin);
    page.legend(WAYS.iter().enumerate().map(|(i, way)| (Key::Series(i, way.colour), way.name)));
    for mut pools in grouped(entries.iter().map(|it| &**it), |it| it.setting()) {
        pools.sort_by_key(|it| it.segments);
        page.section(
            "Time of one call (logarithmic)",
            &format!("Segments of {}", pools[0].setting()),
        );
        let area = Area::new(CONTENT_X, [page.y + 20.0, page.y + 340.0]);
        chart(&mut page.canvas, area, &pools);
        page.y = area.bottom + X_AXIS_HEIGHT + 8.0;
    }
    let iterations = over(|it| it.iterations.0 as f64, Unit::Plain);
    let method = format!("All times are measured, over {iterations} calls at each count.");
    page.finish(&[("Method", &method)], &origin)
}

fn chart(canvas: &mut Canvas, area: Area, pools: &[&Segments]) {
    let counts = pools.iter().map(|it| it.segments.0 as f64);
    // Half of each time is in range too, which keeps room for labels under the lowest points.
    let times = WAYS.iter().flat_map(|way| pools.iter().map(|it| (way.ns)(it)));
    let axes = (
        Axis::logarithmic(counts, [1.0, 1e10], Unit::Plain),
        Axis::logarithmic(times.flat_map(|ns| [ns / 2.0, ns]), [0.01, 1e12], Unit::Ns),
    );
    let plot = Plot::new(canvas, area, axes, "segments in the pool (logarithmic)");
    for (index, way) in WAYS.iter().enumerate() {
        let points: Vec<_> = pools.iter().map(|it| (it.segments.0 as f64, (way.ns)(it))).collect();
        plot.series(canvas, &points, index, way.colour);
        for point in points {
            let (x, y) = plot.place(point);
            let (label, y) = (Unit::Ns.show(point.1), y + way.label_offset);
            let width = SMALL.width(&label);
            let left = (x - width / 2.0).clamp(plot.area.left + 4.0, plot.area.right - width);
            if canvas.is_free(Area::new([left - 4.0, left + width + 4.0], [y - 8.0, y + 8.0])) {
                canvas.text([left, left + width], y, Align::Left, SMALL, &label);
            }
        }
    }
}
