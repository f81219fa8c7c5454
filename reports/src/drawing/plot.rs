//! A frame with two axes, for curves and columns.

use super::{
    axis::Axis,
    canvas::{Align, Area, Canvas, Point},
    colour::{Colour, GREY},
    font::SMALL,
};

const Y_LABEL_WIDTH: f64 = 72.0;
/// What a plot takes below its area, for ticks and the name of its axis.
pub const X_AXIS_HEIGHT: f64 = 44.0;

pub struct Plot {
    pub area: Area,
    x: Axis,
    y: Axis,
}

impl Plot {
    /// Draws the axes. Labels go inside `outer` on the left, and take [`X_AXIS_HEIGHT`] below it.
    pub fn new(canvas: &mut Canvas, outer: Area, (x, y): (Axis, Axis), x_name: &str) -> Self {
        let area = Area { left: outer.left + Y_LABEL_WIDTH, ..outer };
        x.draw_horizontal(canvas, area, area.bottom + 16.0);
        y.draw_vertical(canvas, area, Y_LABEL_WIDTH);
        canvas.horizontal_line(area.x_range(), area.bottom, GREY);
        canvas.text(area.x_range(), area.bottom + 34.0, Align::Centre, SMALL, x_name);
        Self { area, x, y }
    }

    pub fn place(&self, (x, y): Point) -> Point {
        (self.x.place(x, self.area.x_range()), self.y.place(y, [self.area.bottom, self.area.top]))
    }

    pub fn curve(&self, canvas: &mut Canvas, points: &[Point], thickness: f64, colour: Colour) {
        let mut placed: Vec<_> = points.iter().map(|&point| self.place(point)).collect();
        placed.dedup_by(|a, b| (a.0 - b.0).hypot(a.1 - b.1) < 1.5);
        match placed[..] {
            [only] => canvas.marker(only, 0, colour),
            _ => canvas.line(&placed, thickness, colour),
        }
    }

    /// A curve with the marker of series `index` on each point.
    pub fn series(&self, canvas: &mut Canvas, points: &[Point], index: usize, colour: Colour) {
        let placed: Vec<_> = points.iter().map(|&point| self.place(point)).collect();
        canvas.line(&placed, 2.0, colour);
        for point in placed {
            canvas.marker(point, index, colour);
        }
    }
}
