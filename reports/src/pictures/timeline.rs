//! A step's streams on a time axis, and where their time goes.

use super::phrases::{SIMULATED, short_name};
use crate::{
    drawing::{
        axis::Axis,
        bars::Cell,
        canvas::{Align, Area, Canvas, largest},
        chart::Chart,
        colour::{self, Colour, FAINT_TEXT, GREY, GREY_TINT},
        font::{BODY, SMALL},
        legend::Key,
        page::{CONTENT_X, Origin, Page},
        table::{Group, Panel, Row},
        units::{Unit, counted, ms, percent},
    },
    records::{Entry, distinct, grouped},
    schema::{Span, Stream, Timeline, total_ms},
};

const MAX_RANKS: usize = 4;
const MAX_NAMES: usize = 12;
const LANE_HEIGHT: f64 = 26.0;
const LANES: [f64; 2] = [CONTENT_X[0] + 96.0, CONTENT_X[1] - 150.0];

/// Fixed, so that a kind of work has the same colour in every picture. The last takes the rest.
const KINDS: [(&str, Colour); 12] = [
    ("guard", colour::OLIVE),
    ("momentum", colour::CYAN),
    ("sum_squares, norms, normalise", colour::SAND),
    ("product", colour::INDIGO),
    ("copy", colour::PURPLE),
    ("update", colour::TEAL),
    ("adamw", colour::GREEN),
    ("qk_clip", colour::WINE),
    ("exchange", colour::ROSE),
    ("fetch", colour::BLUE),
    ("write_back", colour::ORANGE),
    ("other", GREY),
];

fn kind(span: &Span) -> usize {
    let known = KINDS.iter().position(|(names, _)| names.split(", ").any(|it| it == span.name));
    known.unwrap_or(KINDS.len() - 1)
}

pub fn draw(entries: &[Entry<Timeline>]) -> Canvas {
    let origin = Origin::of(entries);
    let mut ranks: Vec<&Timeline> = entries.iter().map(|it| &**it).collect();
    ranks.sort_by_key(|it| it.rank);
    let longer = |a: &&Timeline, b: &&Timeline| a.step_ms().total_cmp(&b.step_ms());
    let slowest = ranks.iter().copied().rev().max_by(longer).unwrap_or(ranks[0]);
    // The slowest rank sets the step's time, so it is shown whatever its number.
    if ranks.len() > MAX_RANKS {
        ranks.truncate(MAX_RANKS);
        if ranks.iter().all(|it| it.rank != slowest.rank) {
            ranks[MAX_RANKS - 1] = slowest;
        }
    }
    let title = format!(
        "One step of {}, stream by stream: {}, {}",
        short_name(&slowest.workload),
        short_name(&slowest.layout),
        slowest.offload.label()
    );
    let simulated = entries.iter().any(|it| it.simulated);
    let mut page = Page::of_one_run(&title, &finding(slowest, ranks.len()), &origin);
    if simulated {
        page.warn("SIMULATED: the ranks shared one GPU, so each also waited for the others' work.");
    }
    let mut kinds = distinct(ranks.iter().flat_map(|it| &it.spans).map(kind));
    kinds.sort();
    page.legend(kinds.into_iter().map(|kind| (Key::Solid(KINDS[kind].1), KINDS[kind].0)));

    let extents = || ranks.iter().filter_map(|it| it.extent_ms());
    let start_ms = extents().map(|[start, _]| start).reduce(f64::min).unwrap_or(0.0);
    let axis = Axis::linear(0.0, largest(extents().map(|[_, end]| end - start_ms)), Unit::Ms);
    for timeline in &ranks {
        rank(&mut page, timeline, axis, start_ms);
    }
    breakdown(&mut page, slowest);
    let method = format!(
        "Spans are {}, and time runs from the first. Where several kinds of work share a pixel, \
         each gets its share of the lane's height. A share of the step counts from the rank's \
         first span to its last.",
        if simulated { SIMULATED } else { "measured" }
    );
    page.finish(&[("Method", &method)], &origin)
}

fn finding(slowest: &Timeline, shown: usize) -> String {
    let step_ms = slowest.step_ms();
    let mut finding = format!(
        "The step takes {}. Compute is busy for {} of it, and two or more streams for {}.",
        ms(step_ms),
        percent(total_ms(&slowest.busy(Stream::Compute)), step_ms),
        percent(total_ms(&slowest.overlap()), step_ms),
    );
    let busy = Stream::ALL.map(|stream| (total_ms(&slowest.busy(stream)), stream));
    let busiest = busy.into_iter().rev().max_by(|a, b| a.0.total_cmp(&b.0));
    if let Some((busy_ms, stream)) = busiest.filter(|it| it.1 != Stream::Compute) {
        finding += &format!(" The busiest is {}, at {}.", stream.name(), percent(busy_ms, step_ms));
    }
    if slowest.ranks.0 > 1 {
        finding += &format!(" That is rank {}, the slowest recorded.", slowest.rank);
    }
    if shown < slowest.ranks.0 {
        finding += &format!(" Shown: {shown} of {}.", counted(slowest.ranks.0, "rank"));
    }
    finding
}

fn rank(page: &mut Page, timeline: &Timeline, axis: Axis, start_ms: f64) {
    let size = counted(timeline.spans.len(), "span");
    page.section(&format!("Rank {}: {}, {size}", timeline.rank, ms(timeline.step_ms())), "");
    let mut lanes = Vec::new();
    for stream in Stream::ALL {
        let spans = timeline.spans.iter().filter(|span| span.stream == stream);
        let work: Vec<_> = spans.map(|span| (span.interval_ms(), kind(span))).collect();
        if !work.is_empty() {
            lanes.push((stream.name(), work, timeline.busy(stream), KINDS.map(|kind| kind.1)));
        }
    }
    if lanes.len() > 1 {
        let overlap = timeline.overlap();
        let work = overlap.iter().map(|&interval| (interval, 0)).collect();
        lanes.push(("2+ at once", work, overlap, [FAINT_TEXT; KINDS.len()]));
    }
    let (canvas, top) = (&mut page.canvas, page.y + 20.0);
    let pitch = LANE_HEIGHT + 6.0;
    let bottom = top + pitch * lanes.len() as f64;
    Chart::strip(Area::new(LANES, [top, bottom]), axis, true).draw_on(canvas);
    let figures = [LANES[1] + 20.0, CONTENT_X[1] - 48.0];
    canvas.text([figures[0], CONTENT_X[1]], top - 15.0, Align::Right, SMALL, "busy");
    for ((name, work, busy, colours), place) in lanes.into_iter().zip(0..) {
        let y = top + pitch * (f64::from(place) + 0.5);
        let area = Area::new(LANES, [y - LANE_HEIGHT / 2.0, y + LANE_HEIGHT / 2.0]);
        let pixels = |ms: f64| axis.place(ms - start_ms, [0.0, LANES[1] - LANES[0]]);
        lane(canvas, area, work.into_iter().map(|(ends, kind)| (ends.map(pixels), kind)), colours);
        canvas.text([CONTENT_X[0], LANES[0] - 8.0], y, Align::Left, BODY, name);
        canvas.text(figures, y, Align::Right, BODY, &ms(total_ms(&busy)));
        let share = percent(total_ms(&busy), timeline.step_ms());
        canvas.text([figures[1] + 4.0, CONTENT_X[1]], y, Align::Right, BODY.strong(), &share);
    }
    page.y = bottom + 12.0;
}

/// Most spans are narrower than a pixel. Rounding each up would hide the gaps between them.
fn lane(
    canvas: &mut Canvas,
    area: Area,
    work: impl Iterator<Item = ([f64; 2], usize)>,
    colours: [Colour; KINDS.len()],
) {
    let mut shares = vec![[0.0; KINDS.len()]; (area.right - area.left) as usize];
    for ([from, to], kind) in work {
        for (x, share) in shares.iter_mut().enumerate().take(to.ceil() as usize).skip(from as usize)
        {
            share[kind] += to.min(x as f64 + 1.0) - from.max(x as f64);
        }
    }
    canvas.fill(area, GREY_TINT);
    for (share, x) in shares.iter().zip(0..) {
        let scale = LANE_HEIGHT / share.iter().sum::<f64>().max(1.0);
        let mut y = area.bottom;
        for (share, colour) in share.iter().zip(colours).filter(|(share, _)| **share > 0.0) {
            canvas.vertical_line(area.left + f64::from(x), [y - share * scale, y], colour);
            y -= share * scale;
        }
    }
}

fn breakdown(page: &mut Page, timeline: &Timeline) {
    let sum_ms = |spans: &[&Span]| spans.iter().map(|it| it.end_ms.0 - it.start_ms.0).sum::<f64>();
    let row = |label: &str, spans: &[&Span], colour| {
        let share = percent(sum_ms(spans), timeline.step_ms());
        let remark = format!("{share} of the step, {}", counted(spans.len(), "span"));
        Row::new(label, [Cell::bar(ms(sum_ms(spans)), sum_ms(spans), colour).remark(remark)])
    };
    let group = |stream: Stream| {
        let spans = timeline.spans.iter().filter(|span| span.stream == stream);
        let mut names = grouped(spans, |span| span.name.clone());
        names.sort_by(|a, b| sum_ms(b).total_cmp(&sum_ms(a)));
        let rest = names.split_off(names.len().min(MAX_NAMES)).concat();
        let named = names.iter().map(|it| row(&it[0].name, it, KINDS[kind(it[0])].1));
        let rest = (!rest.is_empty()).then(|| row("all the rest", &rest, GREY));
        Group { name: stream.name().into(), details: Vec::new(), rows: named.chain(rest).collect() }
    };
    let groups: Vec<_> =
        Stream::ALL.map(group).into_iter().filter(|it| !it.rows.is_empty()).collect();
    page.section(&format!("Where rank {}'s time goes", timeline.rank), "");
    page.table(&[Panel::bars("", "", Unit::Ms, 1.0)], &groups);
}
