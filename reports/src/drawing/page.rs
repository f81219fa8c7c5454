//! What every picture has: a title, its finding, warnings, and where its figures came from.

use super::{
    canvas::{Area, Canvas, WIDTH},
    colour::{ALARM, ALARM_TINT, DIVIDER, TEXT},
    font::{HEADING, LEAD, SMALL, TITLE},
    units::counted,
};
use crate::{
    records::{Entry, distinct},
    schema::{Environment, Record},
};

const MARGIN: f64 = 36.0;
pub const CONTENT_X: [f64; 2] = [MARGIN, WIDTH - MARGIN];
const MAX_ENVIRONMENTS: usize = 4;

/// The records behind a picture.
#[derive(Clone)]
pub struct Origin<'a> {
    records: Vec<&'a Record>,
    repeats: usize,
}

impl<'a> Origin<'a> {
    pub fn of<'b, T: 'a>(entries: impl IntoIterator<Item = &'b Entry<'a, T>>) -> Self
    where
        'a: 'b,
    {
        let (records, repeats): (_, Vec<_>) =
            entries.into_iter().map(|entry| (entry.record, entry.repeats)).unzip();
        Self { records, repeats: repeats.iter().sum() }
    }

    fn environments(&self) -> impl Iterator<Item = &'a Environment> {
        self.records.iter().map(|record| &record.environment)
    }

    pub fn runs(&self) -> Vec<Option<&'a str>> {
        distinct(self.environments().map(|environment| environment.run.as_deref()))
    }

    pub fn cards(&self) -> Vec<&'a str> {
        distinct(self.environments().map(|environment| environment.device.as_str()))
    }

    pub fn kernels(&self) -> Vec<&'a str> {
        distinct(self.environments().filter_map(|environment| environment.kernels.as_deref()))
    }

    /// Footnotes under `label`: card, driver, versions and run.
    pub fn notes(&self, label: &'static str) -> Vec<(&'static str, String)> {
        // A peer's record says less about the same run, and would only repeat it.
        let ours = self.environments().filter(|environment| environment.version.is_some());
        let ours = distinct(ours.map(|environment| (&environment.device, &environment.run)));
        let adds =
            |it: &&Environment| it.version.is_some() || !ours.contains(&(&it.device, &it.run));
        let mut lines = distinct(self.environments().filter(adds).map(Environment::describe));
        if lines.len() > MAX_ENVIRONMENTS {
            let rest = lines.split_off(MAX_ENVIRONMENTS).len();
            lines.push(format!("and {}", counted(rest, "other")));
        }
        if self.repeats > 0 {
            let repeats = counted(self.repeats, "repeated record");
            lines.push(format!("Left out: {repeats}. The last counts, but never hides a failure."));
        }
        lines
            .into_iter()
            .enumerate()
            .map(|(i, line)| (if i == 0 { label } else { "" }, line))
            .collect()
    }
}

/// A canvas that is filled from the top down.
pub struct Page {
    pub canvas: Canvas,
    /// Where the next part goes.
    pub y: f64,
}

impl Page {
    /// Starts a page, and warns at once if any record is inexact.
    pub fn new(title: &str, finding: &str, origin: &Origin) -> Self {
        let mut canvas = Canvas::default();
        let y = canvas.paragraph(CONTENT_X, 26.0, 2, TITLE, title) + 2.0;
        let y = canvas.paragraph(CONTENT_X, y, 4, LEAD, finding) + 14.0;
        let mut page = Self { canvas, y };
        let inexact = origin.records.iter().filter(|record| record.inexact).count();
        if inexact > 0 {
            page.warn(&format!(
                "INEXACT: kernels that change rounding made {inexact} of the {} drawn here. \
                 Their bits are not the oracle's.",
                counted(origin.records.len(), "record")
            ));
        }
        page
    }

    /// Starts a page of measurements that only compare fairly within one run on one card.
    pub fn of_one_run(title: &str, finding: &str, origin: &Origin) -> Self {
        let mut page = Self::new(title, finding, origin);
        let (runs, cards) = (origin.runs().len(), origin.cards().len());
        if runs > 1 || cards > 1 {
            page.warn(&format!(
                "MIXED RUNS: these figures come from {} on {}. A ratio is only fair within one \
                 run on one card.",
                counted(runs.max(cards), "run"),
                counted(cards, "card model")
            ));
        }
        page
    }

    pub fn warn(&mut self, warning: &str) {
        let x_range = [CONTENT_X[0] + 18.0, CONTENT_X[1] - 12.0];
        let style = HEADING.coloured(ALARM);
        let y_range =
            [self.y, self.canvas.paragraph(x_range, self.y + 8.0, 3, style, warning) + 8.0];
        self.canvas.fill(Area::new(CONTENT_X, y_range), ALARM_TINT);
        self.canvas.fill(Area::new([CONTENT_X[0], CONTENT_X[0] + 5.0], y_range), ALARM);
        self.y = y_range[1] + 12.0;
    }

    /// A rule, and under it a heading with a remark.
    pub fn section(&mut self, heading: &str, remark: &str) {
        self.canvas.horizontal_line(CONTENT_X, self.y, DIVIDER);
        let y = self.canvas.paragraph(CONTENT_X, self.y + 10.0, 2, HEADING, heading);
        self.y = self.canvas.paragraph(CONTENT_X, y, 2, SMALL, remark) + 8.0;
    }

    /// Ends the page with labelled notes, and then with where its records were made.
    pub fn finish(self, notes: &[(&str, &str)], origin: &Origin) -> Canvas {
        self.finish_with(notes, &origin.notes("Recorded on"))
    }

    pub fn finish_with(mut self, notes: &[(&str, &str)], origins: &[(&str, String)]) -> Canvas {
        self.canvas.horizontal_line(CONTENT_X, self.y + 12.0, DIVIDER);
        let mut y = self.y + 24.0;
        let origins = origins.iter().map(|(label, line)| (*label, line.as_str()));
        for (label, note) in notes.iter().copied().chain(origins).filter(|(_, n)| !n.is_empty()) {
            let indent = CONTENT_X[0] + 100.0;
            self.canvas.paragraph(
                [CONTENT_X[0], indent],
                y,
                1,
                SMALL.strong().coloured(TEXT),
                label,
            );
            y = self.canvas.paragraph([indent, CONTENT_X[1]], y, 4, SMALL, note) + 3.0;
        }
        self.canvas.height = y + 22.0;
        self.canvas
    }
}
