//! Distance from the polar factor against cost, for every candidate iteration on one input.

use std::ptr;

use super::{
    coefficients::Tables,
    phrases::{TIED, are_tied, distance, range, short_name},
    standings::{Finisher, Standings},
};
use crate::{
    drawing::{
        axis::Axis,
        bars::Cell,
        canvas::{Align, Area, Canvas, largest},
        chart::{Chart, Pen, X_LABELS_HEIGHT, Y_LABELS_WIDTH},
        colour::{ALARM, ALARM_TINT, GREY, TEXT},
        font::{BODY, SMALL},
        page::{CONTENT_X, Origin, Page},
        table::{Group, Panel, Row},
        units::{Unit, change, counted, significant},
    },
    records::{Entry, distinct, grouped},
    schema::Ranking,
};

const CHART_X: [f64; 2] = [CONTENT_X[0] + Y_LABELS_WIDTH, CONTENT_X[1] - 270.0];
const CHART_HEIGHT: f64 = 300.0;
const DISTANCE_LIMITS: [f64; 2] = [1e-8, 4.0];
const MOST_FRONTIER_ROWS: usize = 8;
const MOST_DIVERGED_ROWS: usize = 3;

pub fn draw(entries: &[Entry<Ranking>]) -> Canvas {
    let origin = Origin::of(entries);
    let candidates: Vec<&Ranking> = entries.iter().map(|it| &**it).collect();
    let standings = Standings::new(&candidates);
    // The winner and the default have a colour however many tables there are.
    let first = standings.winner().map(|it| it.candidate).into_iter().chain(standings.default);
    let rest = standings.finishers.iter().map(|it| it.candidate).chain(candidates.iter().copied());
    let tables = Tables::new(first.chain(rest).map(|it| it.coefficients.as_str()));

    let verdict = match standings.winner() {
        Some(winner) => BODY.shorten(&name(winner.candidate, &tables), 520.0) + " wins",
        None => "no winner".into(),
    };
    let title = format!("Ranking on {}: {verdict}", short_name(&entries[0].input));
    let mut page = Page::new(&title, &finding(&standings, &tables), &origin);
    if distinct(candidates.iter().map(|it| it.matrices)).len() > 1 {
        page.warn("UNEQUAL: the candidates did not all run on the same number of matrices.");
    }
    if standings.default.is_some_and(|it| it.distance().is_none()) {
        page.warn("DIVERGED: the default iteration.");
    }
    chart(&mut page, &candidates, &standings, &tables);
    let named = table(&mut page, &standings, &tables);

    let method = format!(
        "Distances are measured, relative, and the mean over the matrices, of which there are {}. \
         Cost is worked out: the operations of the products, over all of them. A candidate is on \
         the frontier if none of the same cost or less ends nearer. {TIED}",
        range(candidates.iter().map(|it| it.matrices.0 as f64), |it| Unit::Plain.show(it)),
    );
    let spelt_out = tables.notes(&named);
    let notes = spelt_out.iter().map(|(name, rows)| (name.as_str(), *rows));
    page.finish(&Vec::from_iter([("Method", method.as_str())].into_iter().chain(notes)), &origin)
}

fn name(candidate: &Ranking, tables: &Tables) -> String {
    format!("{} ({})", tables.name(&candidate.coefficients), candidate.setting().join(", "))
}

fn finding(standings: &Standings, tables: &Tables) -> String {
    let Standings { finishers, diverged, default } = standings;
    let total = counted(finishers.len() + diverged.len(), "candidate");
    let diverged = format!("Diverged: {} of {total}.", diverged.len());
    let scope = if default.is_some() { "those that cost no more than the default" } else { "all" };
    let Some(winner) = standings.winner() else {
        return format!("Of {scope}, none reached a result. {diverged}");
    };
    let against = match default.and_then(|it| Some((it, it.distance()?))) {
        None => String::new(),
        Some((default, _)) if ptr::eq(default, winner.candidate) => " It is the default.".into(),
        Some((default, far)) => format!(
            " {} the default's {}: distance {}, cost {}.",
            if are_tied(winner.distance, far) { "That is as good as tied with" } else { "Against" },
            distance(far),
            change(far, winner.distance),
            change(default.gflop.0, winner.gflop),
        ),
    };
    let is_bargain =
        |it: &&Finisher| it.gflop < winner.gflop && are_tied(winner.distance, it.distance);
    let bargain = finishers.iter().filter(is_bargain).min_by(|a, b| a.gflop.total_cmp(&b.gflop));
    let bargain = bargain.map_or(String::new(), |it| {
        let (name, cost) =
            (short_name(&name(it.candidate, tables)), change(winner.gflop, it.gflop));
        format!(" As good as tied, and cheaper: {name}, cost {cost}.")
    });
    let far = distance(winner.distance);
    format!(
        "Of {scope}, it ends nearest to the polar factor, at {far}.{against}{bargain} {diverged}"
    )
}

fn chart(page: &mut Page, candidates: &[&Ranking], standings: &Standings, tables: &Tables) {
    let x = Axis::linear(0.0, 1.04 * largest(candidates.iter().map(|it| it.gflop.0)), Unit::Plain);
    let distances = standings.finishers.iter().map(|it| it.distance);
    let y = Axis::logarithmic(distances, DISTANCE_LIMITS, Unit::Plain);
    if !standings.diverged.is_empty() {
        diverged(page, x, standings, tables);
    }
    let area = Area::new(CHART_X, [page.y + 28.0, page.y + 28.0 + CHART_HEIGHT]);
    let title = "Distance from the polar factor (logarithmic). Lower and further left is better";
    let mut chart = Chart::new(area, [x, y], title, "cost, GFLOP");
    let point = |it: &Finisher| (it.gflop, it.distance);

    let frontier = standings.frontier();
    // Steps, because nothing can be had between two candidates.
    let steps = frontier.array_windows().flat_map(|[a, b]| [point(a), (b.gflop, a.distance)]);
    chart.series(None, Pen::ThinLine, GREY, steps.chain(frontier.last().map(point)).collect());
    if let Some(cost) = standings.default.map(|it| it.gflop.0) {
        chart.series(None, Pen::ThinLine, TEXT, vec![(cost, 0.0), (cost, f64::MAX)]);
    }
    for it in candidates {
        let points = Vec::from_iter(it.distance().map(|distance| (it.gflop.0, distance)));
        let table = &it.coefficients;
        chart.series(Some(&tables.key(table)), Pen::Dot, tables.colour(table), points);
    }
    for it in &frontier {
        chart.series(
            None,
            Pen::LargeDot,
            tables.colour(&it.candidate.coefficients),
            vec![point(it)],
        );
    }
    chart.series(Some("large: on the frontier"), Pen::LargeDot, GREY, Vec::new());
    if let Some(winner) = standings.winner() {
        chart.series(Some("the winner"), Pen::Ring, TEXT, vec![point(&winner)]);
    }
    if let Some(default) = standings.default {
        let points = Vec::from_iter(default.distance().map(|distance| (default.gflop.0, distance)));
        chart.series(Some("the default"), Pen::Square, TEXT, points);
        chart.series(Some("upright: the default's cost"), Pen::ThinLine, TEXT, Vec::new());
    }
    chart.legend(Area::new([CHART_X[1] + 30.0, CONTENT_X[1]], area.y_range()));
    chart.draw_on(&mut page.canvas);
    page.y = area.bottom + X_LABELS_HEIGHT + 10.0;
}

/// They have a cost but no distance, so they get a strip of their own over the chart. Each colour
/// has its own height in it, because the tables often diverge at the same cost.
fn diverged(page: &mut Page, x: Axis, standings: &Standings, tables: &Tables) {
    let lanes = grouped(&standings.diverged, |it| tables.key(&it.coefficients));
    let count = lanes.len() as f64;
    let area = Area::new(CHART_X, [page.y, page.y + 12.0 * (count + 1.0)]);
    let (label, alarm) = ([CONTENT_X[0], CHART_X[0] - 8.0], SMALL.strong().coloured(ALARM));
    page.canvas.text(label, (area.top + area.bottom) / 2.0, Align::Right, alarm, "diverged");
    page.canvas.fill(area, ALARM_TINT);
    let mut strip = Chart::strip(area, x, false);
    for (lane, place) in lanes.iter().zip(1..) {
        for it in lane {
            let points = vec![(it.gflop.0, f64::from(place) / (count + 1.0))];
            strip.series(None, Pen::Cross, tables.colour(&it.coefficients), points.clone());
            strip.series(None, Pen::Square, TEXT, if it.default { points } else { Vec::new() });
        }
    }
    strip.draw_on(&mut page.canvas);
    page.y = area.bottom;
}

/// The frontier around the winner, the default, and some that diverged. Returns the tables named.
fn table<'a>(page: &mut Page, standings: &Standings<'a>, tables: &Tables) -> Vec<&'a str> {
    let winner = standings.winner().map(|it| it.candidate);
    let is_winner = |it: &Ranking| winner.is_some_and(|winner| ptr::eq(winner, it));
    let frontier = Vec::from_iter(standings.frontier().iter().map(|it| it.candidate));
    let centre = frontier.iter().position(|it| is_winner(it)).unwrap_or(0);
    let last_start = frontier.len().saturating_sub(MOST_FRONTIER_ROWS);
    let start = centre.saturating_sub(MOST_FRONTIER_ROWS / 2).min(last_start);
    let near = &frontier[start..frontier.len().min(start + MOST_FRONTIER_ROWS)];
    let default = standings.default.filter(|&it| !near.iter().any(|&near| ptr::eq(near, it)));
    let diverged = &standings.diverged[..standings.diverged.len().min(MOST_DIVERGED_ROWS)];
    let parts = [
        ("Frontier", near, frontier.len()),
        ("Default", default.as_slice(), 1),
        ("Diverged", diverged, standings.diverged.len()),
    ];
    let group = |&(name, shown, all): &(&str, &[&Ranking], usize)| Group {
        name: name.into(),
        details: Vec::from_iter((shown.len() < all).then(|| format!("{} of {all}", shown.len()))),
        rows: shown.iter().map(|it| row(it, is_winner(it), tables)).collect(),
    };
    let mut panels = vec![Panel::text("GFLOP", ""), Panel::bars("Distance", "", Unit::Plain, 1.0)];
    let shown = || parts.iter().flat_map(|part| part.1);
    if shown().any(|it| it.worst.is_some() || it.worst_distance.is_some()) {
        panels.push(Panel::text("Worst matrix", ""));
    }
    page.table(&panels, &Vec::from_iter(parts.iter().filter(|it| !it.1.is_empty()).map(group)));
    shown().map(|&it| it.coefficients.as_str()).collect()
}

fn row(it: &Ranking, is_winner: bool, tables: &Tables) -> Row {
    let roles = [is_winner.then_some("winner"), it.default.then_some("default")];
    let roles = Vec::from_iter(roles.into_iter().flatten()).join(", ");
    let outcome = match it.distance() {
        Some(far) => Cell::bar(distance(far), far, tables.colour(&it.coefficients)).remark(roles),
        None if it.diverged == 0 => Cell::default().verdict("diverged", false),
        None => Cell::default().verdict(format!("on {} of {}", it.diverged, it.matrices.0), false),
    };
    let worst = Cell::text(it.worst_distance.map(|far| distance(far.0)).unwrap_or_default());
    let worst = worst.remark(it.worst.clone().unwrap_or_default());
    let cost = Cell::text(significant(it.gflop.0, 3));
    Row::new(name(it, tables), [cost, outcome, worst]).strong(is_winner)
}
