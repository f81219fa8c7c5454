//! One cell of a table: a figure, its stacked bar, and a remark.

use super::{
    axis::Axis,
    canvas::{Area, Canvas},
    colour::{ALARM, Colour, TEXT},
    font::{SMALL, Style},
};
use crate::schema::Spread;

#[derive(Clone)]
pub struct Segment {
    pub amount: f64,
    pub colour: Colour,
    pub hatched: bool,
}

impl Segment {
    pub fn new(amount: f64, colour: Colour) -> Self {
        Self { amount, colour, hatched: false }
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
    /// An amount to read the bar against, which the legend names.
    pub mark: Option<f64>,
    pub remark: Option<(String, Style)>,
}

impl Cell {
    pub fn text(figure: impl Into<String>) -> Self {
        Self::stack(figure.into(), [])
    }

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

    /// What the axis must hold to show all of it.
    pub fn amounts(&self) -> impl Iterator<Item = f64> {
        let total = self.segments.iter().map(|segment| segment.amount).sum();
        [total].into_iter().chain(self.mark).chain(self.spread.into_iter().flat_map(|it| it.0))
    }

    /// Draws the bar in a row's `area`. A negative amount runs to the left.
    pub fn draw_bar(&self, canvas: &mut Canvas, area: Area, axis: Axis) {
        let place = |amount| axis.place(amount, area.x_range()).round();
        let mut sum = 0.0;
        for segment in self.segments.iter().filter(|segment| segment.amount != 0.0) {
            let [from, to] = [sum, sum + segment.amount].map(place);
            // A bar too short to see would read as nothing at all.
            let x_range = [from.min(to), from.max(to).max(place(0.0) + 1.0)];
            let paint = if segment.hatched { Canvas::hatch } else { Canvas::fill };
            paint(canvas, Area::new(x_range, [area.top + 3.0, area.bottom - 3.0]), segment.colour);
            sum += segment.amount;
        }
        if let Some(Spread(spread)) = self.spread {
            whisker(canvas, spread.map(place), (area.top + area.bottom) / 2.0);
        }
        if let Some(x) = self.mark.map(place) {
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
