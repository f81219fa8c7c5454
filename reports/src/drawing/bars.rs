//! One cell of a table: a figure, its stacked bar, and a remark.

use super::{
    axis::Axis,
    canvas::{Align, Area, Canvas, largest},
    colour::{ALARM, BACKGROUND, Colour, TEXT, text_colour_on},
    font::{SMALL, Style},
};
use crate::schema::Spread;

#[derive(Clone)]
pub struct Segment {
    pub amount: f64,
    pub colour: Colour,
    pub hatched: bool,
    /// Longest first. The first that fits is written on the segment.
    pub labels: Vec<String>,
}

impl Segment {
    pub fn new(amount: f64, colour: Colour) -> Self {
        Self { amount, colour, hatched: false, labels: Vec::new() }
    }

    pub fn hatched(self, hatched: bool) -> Self {
        Self { hatched, ..self }
    }
}

#[derive(Clone, Default)]
pub struct Cell {
    pub figure: String,
    pub segments: Vec<Segment>,
    pub spread: Option<Spread>,
    /// A limit or target.
    pub mark: Option<f64>,
    pub remark: Option<(String, Style)>,
}

impl Cell {
    pub fn bar(figure: String, amount: f64, colour: Colour) -> Self {
        Self::stack(figure, [Segment::new(amount, colour)])
    }

    pub fn stack(figure: String, segments: impl IntoIterator<Item = Segment>) -> Self {
        Self { figure, segments: segments.into_iter().collect(), ..Self::default() }
    }

    pub fn spread(self, spread: Option<Spread>) -> Self {
        Self { spread, ..self }
    }

    pub fn mark(self, mark: Option<f64>) -> Self {
        Self { mark, ..self }
    }

    pub fn remark(self, remark: impl Into<String>) -> Self {
        self.verdict(remark, true)
    }

    /// A remark that stands out unless all is `well`.
    pub fn verdict(self, remark: impl Into<String>, well: bool) -> Self {
        let style = if well { SMALL } else { SMALL.strong().coloured(ALARM) };
        Self { remark: Some((remark.into(), style)), ..self }
    }

    fn total(&self) -> f64 {
        self.segments.iter().map(|segment| segment.amount).sum()
    }

    /// How far the axis must go to show all of it.
    pub fn max_amount(&self) -> f64 {
        largest([self.total(), self.mark.unwrap_or(0.0), self.spread.map_or(0.0, |it| it.0[1])])
    }

    /// Draws the bar in a row's `area`, on an axis that ends at `high`.
    pub fn draw_bar(&self, canvas: &mut Canvas, area: Area, axis: Axis, high: f64) {
        let place = |amount| axis.place(amount, area.x_range()).round();
        let y_range = [area.top + 3.0, area.bottom - 3.0];
        let middle = (area.top + area.bottom) / 2.0;
        let mut sum = 0.0;
        for segment in self.segments.iter().filter(|segment| segment.amount > 0.0) {
            // A bar too short to see would read as nothing at all.
            let x_range = [place(sum), place(sum + segment.amount).max(area.left + 1.0)];
            let paint = if segment.hatched { Canvas::hatch } else { Canvas::fill };
            paint(canvas, Area::new(x_range, y_range), segment.colour);
            let style = Style { size: 12.0, ..SMALL.coloured(text_colour_on(segment.colour)) };
            let fits = |label: &&String| style.width(label) + 8.0 <= x_range[1] - x_range[0];
            if let Some(label) = segment.labels.iter().find(fits) {
                canvas.text(x_range, middle, Align::Centre, style, label);
            }
            sum += segment.amount;
        }
        if sum > high {
            // The usual slash through a bar that is cut short.
            let x = area.right - 12.0;
            canvas.line(
                &[(x + 3.0, area.top + 1.0), (x - 3.0, area.bottom - 1.0)],
                4.0,
                BACKGROUND,
            );
        } else if let Some(Spread(spread)) = self.spread {
            whisker(canvas, spread.map(place), middle);
        }
        if let Some(x) = self.mark.map(place) {
            if x > area.left + 3.0 {
                canvas.fill(Area::new([x - 2.0, x + 2.0], y_range), BACKGROUND);
            }
            canvas.fill(Area::new([x - 1.0, x + 1.0], area.y_range()), TEXT);
        }
    }
}

pub fn whisker(canvas: &mut Canvas, x_range: [f64; 2], y: f64) {
    canvas.horizontal_line(x_range, y - 0.5, TEXT);
    for x in x_range {
        canvas.vertical_line(x, [y - 4.0, y + 5.0], TEXT);
    }
}
