//! Which setting brings one matrix nearest to its polar factor.

use super::{
    coefficients::Tables,
    phrases::{TIED, are_tied, distance, short_name},
};
use crate::{
    drawing::{
        axis::Axis,
        bars::Cell,
        canvas::{Area, Canvas, columns},
        chart::{Chart, Pen, X_LABELS_HEIGHT, Y_LABELS_WIDTH},
        colour::TEXT,
        page::{CONTENT_X, Origin, Page},
        table::{Group, Panel, Row},
        units::{Unit, counted, significant},
    },
    records::{Entry, grouped},
    schema::Quality,
};

const LEGEND_X: [f64; 2] = [CONTENT_X[1] - 190.0, CONTENT_X[1]];
const CHART_HEIGHT: f64 = 230.0;

/// The settings that ran on one shape, nearest first. Those with no distance come last.
struct Field<'a> {
    settings: Vec<&'a Quality>,
    tables: &'a Tables<'a>,
}

pub fn draw(entries: &[Entry<Quality>]) -> Canvas {
    let origin = Origin::of(entries);
    let mut settings: Vec<&Quality> = entries.iter().map(|it| &**it).collect();
    let order = |it: &Quality| it.distance().unwrap_or(f64::INFINITY);
    settings.sort_by(|a, b| order(a).total_cmp(&order(b)));
    let names = Vec::from_iter(settings.iter().map(|it| it.coefficients.as_str()));
    let tables = &Tables::new(names.iter().copied());
    // Some shapes are harder than others, so each has a winner of its own.
    let fields = grouped(settings, |it| it.size()).into_iter();
    let fields = Vec::from_iter(fields.map(|settings| Field { settings, tables }));

    let input = short_name(&entries[0].input);
    let (title, finding) = match &fields[..] {
        [only] => (format!("Quality on {input}: {}", only.verdict()), only.finding()),
        _ => {
            let verdicts = fields.iter().map(|it| format!("{}: {}.", it.size(), it.verdict()));
            let title = format!("Quality on {input}, in {}", counted(fields.len(), "shape"));
            (title, Vec::from_iter(verdicts).join(" "))
        }
    };
    let mut page = Page::new(&title, &finding, &origin);
    let diverged = entries.iter().filter(|it| it.diverged_at().is_some()).count();
    if diverged > 0 {
        page.warn(&format!("DIVERGED: {diverged} of {}.", counted(entries.len(), "setting")));
    }
    for field in &fields {
        if fields.len() > 1 {
            page.section(&field.size(), &field.finding());
        }
        field.table(&mut page);
        field.charts(&mut page);
    }
    let method = format!(
        "All figures are measured. The polar factor has every singular value at 1, and the \
         distance is the root mean square of their differences from 1. {TIED} The rounding error \
         is the relative distance from the same iteration in f64. Singular values may be a sample."
    );
    let spelt_out = tables.notes(&names);
    let notes = spelt_out.iter().map(|(name, rows)| (name.as_str(), *rows));
    page.finish(&Vec::from_iter([("Method", method.as_str())].into_iter().chain(notes)), &origin)
}

impl Field<'_> {
    fn size(&self) -> String {
        self.settings[0].size()
    }

    fn name(&self, it: &Quality) -> String {
        format!("{} ({}, {})", self.tables.name(&it.coefficients), it.method, it.operand)
    }

    /// The winner, and those that are as good as tied with it.
    fn leaders(&self) -> &[&Quality] {
        let best = self.settings[0].distance();
        let leads = |it: &&&Quality| best.zip(it.distance()).is_some_and(|(a, b)| are_tied(a, b));
        &self.settings[..self.settings.iter().take_while(leads).count()]
    }

    fn verdict(&self) -> String {
        let Some((winner, tied)) = self.leaders().split_first() else { return "no winner".into() };
        let winner = short_name(&self.name(winner));
        match tied.len() {
            0 => format!("{winner} wins"),
            others => format!("{winner} wins, as good as tied with {}", counted(others, "other")),
        }
    }

    fn finding(&self) -> String {
        let Some(best) = self.settings[0].distance() else {
            return "No setting reached a result that can be used.".into();
        };
        let (leaders, name) = (self.leaders(), |it| short_name(&self.name(it)));
        let mut finding = format!(
            "It ends {} from the polar factor of a {} matrix.",
            distance(best),
            self.size()
        );
        let errors = leaders.iter().filter_map(|&it| Some((it.outcome()?[2], it)));
        if let Some((_, it)) =
            errors.min_by(|a, b| a.0.total_cmp(&b.0)).filter(|_| leaders.len() > 1)
        {
            finding += &format!(" Of those tied, {} has the least rounding error.", name(it));
        }
        let next = self.settings.get(leaders.len()).and_then(|&it| Some((it, it.distance()?)));
        if let Some((it, behind)) = next {
            finding += &format!(" Next is {}, at {}.", name(it), distance(behind));
        }
        finding
    }

    fn table(&self, page: &mut Page) {
        let leaders = self.leaders().len();
        let row = |(place, it): (usize, &&Quality)| {
            let number = |value| significant(value, 3);
            let mut cells = vec![Cell::text(it.error.len().to_string())];
            if let Some((far, [least, most, error])) = it.distance().zip(it.outcome()) {
                let bar = Cell::bar(distance(far), far, self.tables.colour(&it.coefficients));
                let tied = if place < leaders { "as good as tied" } else { "" };
                cells.extend([
                    bar.remark(if place == 0 { "winner" } else { tied }),
                    Cell::text(format!("{} to {}", number(least), number(most))),
                    Cell::text(significant(error, 2)),
                ]);
            } else if let Some(at) = it.diverged_at() {
                cells.push(Cell::default().verdict(format!("diverged at {at}"), false));
            }
            Row::new(self.name(it), cells).strong(place == 0 && leaders > 0)
        };
        let panels = [
            Panel::text("Iterations", ""),
            Panel::bars("Distance from the polar factor", "Shorter is better", Unit::Plain, 1.0),
            Panel::text("Singular values", "at the end"),
            Panel::text("Rounding error", ""),
        ];
        let rows = self.settings.iter().enumerate().map(row).collect();
        page.table(&panels, &[Group { rows, ..Group::default() }]);
    }

    /// One curve for each table, since its methods and operand types would lie on one another.
    fn charts(&self, page: &mut Page) {
        page.y += 8.0;
        page.section("The best setting of each table", "");
        let tables = grouped(self.settings.iter().copied(), |it| it.coefficients.clone());
        let best = Vec::from_iter(tables.iter().map(|same| same[0]));
        let y_range = [page.y + 28.0, page.y + 28.0 + CHART_HEIGHT];
        let places = columns([CONTENT_X[0], LEGEND_X[0] - 24.0], 2, 30.0);
        let area = |it: usize| Area::new([places[it][0] + Y_LABELS_WIDTH, places[it][1]], y_range);

        let course = |it: &Quality| {
            let distances = (0..=it.error.len()).map_while(|step| it.distance_after(step));
            Vec::from_iter((0..).map(f64::from).zip(distances))
        };
        let last = best.iter().map(|it| it.error.len()).max().unwrap_or(0);
        let all = best.iter().flat_map(|it| course(it)).map(|point| point.1);
        let axes = [Axis::whole(0, last), Axis::logarithmic(all, [1e-8, 4.0], Unit::Plain)];
        let mut courses = Chart::new(area(0), axes, "Distance (logarithmic)", "iterations");

        let end = |it: &Quality| {
            let values = it.distance().and(it.spectrum(it.error.len())).unwrap_or_default();
            let pitch = 100.0 / (values.len().max(2) - 1) as f64;
            Vec::from_iter((0..).map(|place| f64::from(place) * pitch).zip(values))
        };
        let all = best.iter().flat_map(|it| end(it)).map(|point| point.1).chain([1.0]);
        let axes = [Axis::linear(0.0, 100.0, Unit::Percent), Axis::spanning(all)];
        let mut ends =
            Chart::new(area(1), axes, "Singular values at the end", "place, largest first");
        ends.series(Some("the polar factor"), Pen::ThinLine, TEXT, vec![(0.0, 1.0), (100.0, 1.0)]);

        for it in best {
            let colour = self.tables.colour(&it.coefficients);
            courses.series(None, Pen::Line, colour, course(it));
            ends.series(Some(&self.tables.key(&it.coefficients)), Pen::Line, colour, end(it));
        }
        ends.legend(Area::new(LEGEND_X, y_range));
        courses.draw_on(&mut page.canvas);
        ends.draw_on(&mut page.canvas);
        page.y = y_range[1] + X_LABELS_HEIGHT;
    }
}
