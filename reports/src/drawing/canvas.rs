//! A list of shapes and measured text, which can be checked before it becomes pixels.

use super::{
    colour::{BACKGROUND, Colour},
    font::Style,
};

pub const WIDTH: f64 = 1400.0;

pub type Point = (f64, f64);

#[derive(Clone, Copy, Debug)]
pub struct Area {
    pub left: f64,
    pub top: f64,
    pub right: f64,
    pub bottom: f64,
}

impl Area {
    pub fn new([left, right]: [f64; 2], [top, bottom]: [f64; 2]) -> Self {
        Self { left, top, right, bottom }
    }

    pub fn around((x, y): Point, width: f64, height: f64) -> Self {
        Self::new([x - width / 2.0, x + width / 2.0], [y - height / 2.0, y + height / 2.0])
    }

    pub fn x_range(self) -> [f64; 2] {
        [self.left, self.right]
    }

    pub fn y_range(self) -> [f64; 2] {
        [self.top, self.bottom]
    }
}

#[derive(Clone, Copy)]
pub enum Align {
    Left,
    Right,
}

pub enum Shape {
    Rectangle(Area),
    Polygon(Vec<Point>),
}

#[derive(Debug)]
pub struct Text {
    pub area: Area,
    pub style: Style,
    pub words: String,
}

#[derive(Default)]
pub struct Canvas {
    pub height: f64,
    pub shapes: Vec<(Shape, Colour)>,
    /// Drawn over all the shapes.
    pub texts: Vec<Text>,
}

impl Canvas {
    pub fn fill(&mut self, area: Area, colour: Colour) {
        self.shapes.push((Shape::Rectangle(area), colour));
    }

    /// Stripes, which mark a figure that was worked out and not measured.
    pub fn hatch(&mut self, area: Area, colour: Colour) {
        self.fill(area, colour);
        let mut x = area.left.round() + 3.0;
        while x + 3.0 < area.right {
            self.fill(Area::new([x, x + 2.0], [area.top + 1.0, area.bottom - 1.0]), BACKGROUND);
            x += 5.0;
        }
    }

    pub fn horizontal_line(&mut self, x_range: [f64; 2], y: f64, colour: Colour) {
        self.fill(Area::new(x_range, [y, y + 1.0]), colour);
    }

    pub fn vertical_line(&mut self, x: f64, y_range: [f64; 2], colour: Colour) {
        self.fill(Area::new([x, x + 1.0], y_range), colour);
    }

    /// One quadrilateral a stretch: plotters' own thick lines grow spikes at sharp turns.
    pub fn line(&mut self, points: &[Point], thickness: f64, colour: Colour) {
        for &[(x0, y0), (x1, y1)] in points.array_windows() {
            let (sine, cosine) = (y1 - y0).atan2(x1 - x0).sin_cos();
            // A filled polygon includes its edge, which adds half a pixel.
            let half = (thickness - 0.5) / 2.0;
            let (x, y) = (sine * half, -cosine * half);
            let corners = [(x0 + x, y0 + y), (x1 + x, y1 + y), (x1 - x, y1 - y), (x0 - x, y0 - y)];
            self.shapes.push((Shape::Polygon(corners.into()), colour));
        }
    }

    /// One line, shortened to fit `across`, and centred on the height `y`.
    pub fn text(&mut self, x_range: [f64; 2], y: f64, align: Align, style: Style, text: &str) {
        let room = x_range[1] - x_range[0];
        let words = style.shorten(text, room);
        let width = style.width(&words);
        let left = match align {
            Align::Left => x_range[0],
            Align::Right => x_range[1] - width,
        };
        if !words.is_empty() {
            let area = Area::around((left + width / 2.0, y), width, style.size * 1.15);
            self.texts.push(Text { area, style, words });
        }
    }

    /// Up to `most_lines` lines from `top` down. Returns where they end.
    pub fn paragraph(
        &mut self,
        x_range: [f64; 2],
        top: f64,
        most_lines: usize,
        style: Style,
        text: &str,
    ) -> f64 {
        let mut y = top;
        for line in style.wrap(text, x_range[1] - x_range[0], most_lines) {
            self.text(x_range, y + style.line_height() / 2.0, Align::Left, style, &line);
            y += style.line_height();
        }
        y
    }
}

/// The largest of some lengths or amounts, or 0.
pub fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, f64::max)
}

/// The least and the greatest of some values.
pub fn min_max(values: impl IntoIterator<Item = f64>) -> Option<(f64, f64)> {
    values.into_iter().map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

/// Splits `across` into `count` equal columns with `gap` between them.
pub fn columns([left, right]: [f64; 2], count: usize, gap: f64) -> Vec<[f64; 2]> {
    let pitch = (right - left + gap) / count as f64;
    let start = |index: usize| (left + pitch * index as f64).round();
    (0..count).map(|index| [start(index), start(index + 1) - gap]).collect()
}
