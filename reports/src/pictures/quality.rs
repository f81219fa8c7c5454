//! Singular values after each iteration, and the error against f64.

use super::phrases::{range, short_name};
use crate::{
    drawing::{
        axis::Axis,
        bars::Cell,
        canvas::{Align, Area, Canvas, columns},
        colour::{ALARM, Colour, GREY, SERIES, TEXT, ramp},
        font::{BODY, SMALL},
        legend::Key,
        page::{CONTENT_X, Origin, Page},
        plot::{Plot, X_AXIS_HEIGHT},
        table::{Group, Panel, Row, Scale},
        units::{Unit, counted, significant},
    },
    records::{Entry, distinct},
    schema::Quality,
};

const VALUE_LIMITS: [f64; 2] = [1e-8, 1e2];
const ERROR_LIMITS: [f64; 2] = [1e-10, 1e2];
const MAX_KEYS: usize = 10;

fn number(value: f64) -> String {
    significant(value, 3)
}

fn iteration_colour(iteration: usize, last: usize) -> Colour {
    match iteration {
        0 => GREY,
        _ if iteration == last => ramp(1.0),
        _ => ramp((iteration - 1) as f64 / (last - 1) as f64),
    }
}

fn series_colour(index: usize) -> Colour {
    SERIES[index % SERIES.len()]
}

pub fn draw(entries: &[Entry<Quality>]) -> Canvas {
    let origin = Origin::of(entries);
    let sizes = distinct(entries.iter().map(|it| it.size()));
    let name = |it: &Quality| match sizes.len() {
        1 => it.setting(),
        _ => format!("{}, {}", it.setting(), it.size()),
    };
    let named: Vec<_> = entries.iter().map(|it| (name(it), &**it)).collect();
    let outcomes = || entries.iter().filter_map(|it| it.outcome());
    let finding = match outcomes().next() {
        None => "No setting reached a finite result.".into(),
        Some(_) => format!(
            "After the last iteration, singular values are {}, and the error against f64 is {}.",
            range(outcomes().flat_map(|[least, most, _]| [least, most]), number),
            range(outcomes().map(|[.., error]| error), number),
        ),
    };
    let title =
        format!("Quality on {} ({})", short_name(&entries[0].input), short_name(&sizes.join(", ")));
    let mut page = Page::new(&title, &finding, &origin);
    let diverged = entries.iter().filter(|it| it.diverged_at().is_some()).count();
    if diverged > 0 {
        page.warn(&format!("DIVERGED: {diverged} of {}.", counted(entries.len(), "setting")));
    }
    let last = entries.iter().map(|it| it.error.len()).max().unwrap_or(0);
    spectra(&mut page, &named, last);
    errors(&mut page, &named, last);
    outcome_table(&mut page, &named);
    let method = "All figures are measured. The error is the relative Frobenius distance from the \
                  same iteration in f64. Singular values may be a sample. A value beyond an axis, \
                  such as 0, is drawn at its end.";
    page.finish(&[("Method", method)], &origin)
}

fn spectra(page: &mut Page, named: &[(String, &Quality)], last: usize) {
    let remark = "Logarithmic. An orthogonal matrix has them all at 1, the black line";
    page.section("Singular values after each iteration", remark);
    let keyed = (0..=last).filter(|&it| it % last.div_ceil(MAX_KEYS).max(1) == 0 || it == last);
    page.legend(keyed.map(|iteration| {
        let label = if iteration == 0 { "input".into() } else { format!("after {iteration}") };
        (Key::Line(iteration_colour(iteration, last)), label)
    }));
    let all = named.iter().flat_map(|(_, it)| it.singular_values.iter().flatten().flatten());
    let y = Axis::logarithmic(all.flatten().copied().chain([1.0]), VALUE_LIMITS, Unit::Plain);
    let per_row = if named.len() == 4 { 2 } else { named.len().min(3) };
    for row in named.chunks(per_row) {
        let y_range = [page.y + 26.0, page.y + 206.0];
        for ((name, quality), x_range) in row.iter().zip(columns(CONTENT_X, per_row, 30.0)) {
            let canvas = &mut page.canvas;
            let note =
                quality.diverged_at().map_or(String::new(), |it| format!("diverged at {it}"));
            let alarm = SMALL.strong().coloured(ALARM);
            let split = x_range[1] - alarm.width(&note);
            canvas.text([x_range[0], split - 8.0], page.y + 6.0, Align::Left, BODY.strong(), name);
            canvas.text([split, x_range[1]], page.y + 6.0, Align::Right, alarm, &note);
            let axes = (Axis::linear(100.0, Unit::Percent), y);
            let plot = Plot::new(canvas, Area::new(x_range, y_range), axes, "place, largest first");
            canvas.horizontal_line(plot.area.x_range(), plot.place((0.0, 1.0)).1, TEXT);
            for iteration in 0..=last {
                let values = quality.spectrum(iteration).unwrap_or_default();
                let pitch = 100.0 / (values.len().max(2) - 1) as f64;
                let points: Vec<_> = (0..).map(|it| f64::from(it) * pitch).zip(values).collect();
                plot.curve(canvas, &points, 2.0, iteration_colour(iteration, last));
            }
        }
        page.y = y_range[1] + X_AXIS_HEIGHT + 12.0;
    }
}

fn errors(page: &mut Page, named: &[(String, &Quality)], last: usize) {
    page.section("Error against f64", "Relative, logarithmic. A line stops where it diverged");
    page.legend(named.iter().enumerate().map(|(i, it)| (Key::Series(i, series_colour(i)), &it.0)));
    let all = named.iter().flat_map(|(_, it)| it.error.iter().flatten().copied());
    let axes = (Axis::whole(1, last), Axis::logarithmic(all, ERROR_LIMITS, Unit::Plain));
    let area = Area::new(CONTENT_X, [page.y + 4.0, page.y + 244.0]);
    let plot = Plot::new(&mut page.canvas, area, axes, "iteration");
    for (index, (_, quality)) in named.iter().enumerate() {
        let finite = quality.error.iter().map_while(|&error| error);
        let points: Vec<_> = (1..).map(f64::from).zip(finite).collect();
        plot.series(&mut page.canvas, &points, index, series_colour(index));
    }
    page.y = area.bottom + X_AXIS_HEIGHT + 12.0;
}

fn outcome_table(page: &mut Page, named: &[(String, &Quality)]) {
    page.section("After the last iteration", "");
    let group = |(index, (name, quality)): (usize, &(String, &Quality))| {
        let bar = |value| Cell::bar(number(value), value, series_colour(index));
        let cells = match (quality.outcome(), quality.diverged_at()) {
            (Some([least, most, error]), _) => {
                vec![bar(least).mark(Some(1.0)), bar(most).mark(Some(1.0)), bar(error)]
            }
            (None, Some(_)) => vec![Cell::stack("diverged".into(), []); 3],
            (None, None) => Vec::new(),
        };
        let rows = vec![Row::new(counted(quality.error.len(), "iteration"), cells)];
        Group { name: name.clone(), details: Vec::new(), rows }
    };
    let panels = ["Smallest singular value", "Largest singular value", "Error against f64"];
    let panels = panels.map(|title| Panel::new(title, "", Scale::UpTo(Unit::Plain, 2.0), 1.0));
    page.table(&panels, &named.iter().enumerate().map(group).collect::<Vec<_>>());
}
