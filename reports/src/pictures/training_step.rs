//! A whole training step under each setting: its time and peak, its memory over time, and its streams.

use super::phrases::short_name;
use crate::{
    drawing::{
        axis::Axis,
        bars::Cell,
        canvas::{Align, Area, Canvas, largest},
        chart::{Chart, LEGEND_PITCH, Pen, X_LABELS_HEIGHT},
        colour::{self, CURVES, Colour},
        font::BODY,
        legend::Key,
        page::{CONTENT_X, Origin, Page},
        table::{Group, Panel, Row},
        units::{Unit, bytes, ms, times},
    },
    records::Entry,
    schema::{Span, Stream, TrainingStep},
};

/// Both charts share it, so that a moment lies on one upright line.
const TIME_X: [f64; 2] = [CONTENT_X[0] + 190.0, CONTENT_X[1] - 230.0];
const LANE_HEIGHT: f64 = 12.0;
/// The last takes the rest.
const KINDS: [(&str, Colour); 6] = [
    ("forward", colour::CYAN),
    ("backward", colour::TEAL),
    ("step", colour::INDIGO),
    ("fetch", colour::BLUE),
    ("write-back", colour::ORANGE),
    ("other", colour::GREY),
];

fn kind(span: &Span) -> usize {
    KINDS.iter().position(|kind| kind.0 == span.name).unwrap_or(KINDS.len() - 1)
}

pub fn draw(entries: &[Entry<TrainingStep>]) -> Canvas {
    let origin = Origin::of(entries);
    let steps: Vec<&TrainingStep> = entries.iter().map(|it| &**it).collect();
    let title = format!("A whole training step of {}", short_name(&steps[0].workload));
    let mut page = Page::of_one_run(&title, &finding(&steps), &origin);
    table(&mut page, &steps);
    let coloured = steps.into_iter().zip(CURVES.into_iter().cycle());
    let traced = Vec::from_iter(coloured.filter(|(step, _)| step.end_ms() > 0.0));
    if !traced.is_empty() {
        let time = Axis::linear(0.0, largest(traced.iter().map(|it| it.0.end_ms())), Unit::Ms);
        memory(&mut page, &traced, time);
        streams(&mut page, &Vec::from_iter(traced.iter().map(|it| it.0)), time);
    }
    let method = "All figures are measured. Times are medians, with their 10th and 90th \
                  percentiles, and memory is by PyTorch's allocator. The charts are of one more \
                  step, under a profiler. Each level of a curve is the peak between two layers.";
    page.finish(&[("Method", method)], &origin)
}

fn finding(steps: &[&TrainingStep]) -> String {
    let first = steps[0];
    let lead = format!(
        "With \"{}\", a step takes {} and {}.",
        first.setting,
        ms(first.ms.0),
        bytes(first.peak_bytes.0)
    );
    let savers = steps.iter().filter(|it| it.peak_bytes.0 < first.peak_bytes.0);
    savers.min_by(|a, b| a.ms.0.total_cmp(&b.ms.0)).map_or(lead.clone(), |best| {
        let (slower, saved) =
            (times(best.ms.0, first.ms.0), first.peak_bytes.0 - best.peak_bytes.0);
        let name = &best.setting;
        format!(
            "{lead} The fastest with less memory is \"{name}\": {slower} the time, and {} less.",
            bytes(saved)
        )
    })
}

fn table(page: &mut Page, steps: &[&TrainingStep]) {
    let row = |(step, &colour): (&&TrainingStep, &Colour)| {
        let time = Cell::bar(ms(step.ms.0), step.ms.0, colour).spread(Some(step.spread_ms));
        let peak = Cell::bar(bytes(step.peak_bytes.0), step.peak_bytes.0, colour);
        let reserved = format!("{} reserved", bytes(step.reserved_bytes.0));
        Row::new(
            &step.setting,
            [time.remark(times(step.ms.0, steps[0].ms.0)), peak.remark(reserved)],
        )
    };
    let rows = steps.iter().zip(CURVES.iter().cycle()).map(row).collect();
    let panels = [
        Panel::bars("Time", "Shorter is better", Unit::Ms, 1.0),
        Panel::bars("Peak device memory", "Allocated", Unit::Bytes, 1.0),
    ];
    page.table(&panels, &[Group { name: String::new(), details: Vec::new(), rows }]);
}

fn memory(page: &mut Page, steps: &[(&TrainingStep, Colour)], time: Axis) {
    page.section("Device memory over time", "");
    let height = (LEGEND_PITCH * steps.len() as f64).max(220.0);
    let y_range = [page.y + 8.0, page.y + 8.0 + height];
    let most = largest(steps.iter().flat_map(|it| &it.0.memory).map(|point| point.1.0));
    let axes = [time, Axis::linear(0.0, most, Unit::Bytes)];
    let mut chart = Chart::new(Area::new(TIME_X, y_range), axes, "", "");
    for &(step, colour) in steps {
        let levels = step.memory.array_windows();
        let curve = levels.flat_map(|[from, to]| [(from.0.0, to.1.0), (to.0.0, to.1.0)]);
        chart.series(Some(&step.setting), Pen::Line, colour, curve.collect());
    }
    chart.legend(Area::new([TIME_X[1] + 20.0, CONTENT_X[1]], y_range));
    chart.draw_on(&mut page.canvas);
    page.y = y_range[1] + X_LABELS_HEIGHT;
}

fn streams(page: &mut Page, steps: &[&TrainingStep], time: Axis) {
    page.section(
        "The streams",
        "Each setting has a lane for computing, and one for each way of the link.",
    );
    let is_used =
        |&index: &usize| steps.iter().flat_map(|it| &it.spans).any(|it| kind(it) == index);
    page.legend((0..KINDS.len()).filter(is_used).map(|it| (Key::Solid(KINDS[it].1), KINDS[it].0)));
    let (top, pitch) = (page.y + 16.0, 3.0 * LANE_HEIGHT + 14.0);
    let bottom = top + pitch * steps.len() as f64;
    Chart::strip(Area::new(TIME_X, [top, bottom]), time, true).draw_on(&mut page.canvas);
    for (step, place) in steps.iter().zip(0..) {
        let first = top + pitch * f64::from(place) + 7.0;
        let label = [CONTENT_X[0], TIME_X[0] - 8.0];
        page.canvas.text(label, first + LANE_HEIGHT / 2.0, Align::Left, BODY, &step.setting);
        for span in &step.spans {
            let lane = match span.stream {
                Stream::Compute | Stream::Exchange => 0.0,
                Stream::Fetch => 1.0,
                Stream::WriteBack => 2.0,
            };
            let (x_range, y) =
                (span.interval_ms().map(|it| time.place(it, TIME_X)), first + lane * LANE_HEIGHT);
            page.canvas.fill(Area::new(x_range, [y, y + LANE_HEIGHT - 1.0]), KINDS[kind(span)].1);
        }
    }
    page.y = bottom + 4.0;
}
