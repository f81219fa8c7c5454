//! Lets plotters draw on a canvas, so that its text is in our font and can be checked.

use std::{convert::Infallible, f64::consts::TAU};

use plotters_backend::{
    BackendColor, BackendCoord, BackendStyle, BackendTextStyle, DrawingBackend, DrawingErrorKind,
    text_anchor::{HPos, VPos},
};

use super::{
    canvas::{Align, Area, Canvas, Point, Shape, WIDTH},
    colour::Colour,
    font::SMALL,
};

/// plotters counts in whole numbers. It is given half pixels, so that curves are smooth.
pub const UNITS_A_PIXEL: f64 = 2.0;

type Drawn = Result<(), DrawingErrorKind<Infallible>>;

fn point((x, y): BackendCoord) -> Point {
    (f64::from(x) / UNITS_A_PIXEL, f64::from(y) / UNITS_A_PIXEL)
}

fn colour(BackendColor { rgb: (red, green, blue), .. }: BackendColor) -> Colour {
    Colour(red, green, blue)
}

fn stroke(canvas: &mut Canvas, points: &[Point], style: &impl BackendStyle) -> Drawn {
    let (thickness, ink) = (f64::from(style.stroke_width()) / UNITS_A_PIXEL, colour(style.color()));
    match *points {
        _ if style.color().alpha == 0.0 => {}
        // Grid lines go on whole pixels, to stay sharp.
        [(x0, y0), (x1, y1)] if thickness == 1.0 && (x0 == x1 || y0 == y1) => {
            let ends = |a: f64, b: f64| [a.min(b), a.max(b) + 1.0];
            canvas.fill(Area::new(ends(x0, x1), ends(y0, y1)), ink);
        }
        _ => canvas.line(points, thickness, ink),
    }
    Ok(())
}

impl DrawingBackend for Canvas {
    type ErrorType = Infallible;

    /// A page's height is not known until it ends.
    fn get_size(&self) -> (u32, u32) {
        ((WIDTH * UNITS_A_PIXEL) as u32, 1 << 30)
    }

    fn ensure_prepared(&mut self) -> Drawn {
        Ok(())
    }

    fn present(&mut self) -> Drawn {
        Ok(())
    }

    fn draw_pixel(&mut self, at: BackendCoord, ink: BackendColor) -> Drawn {
        self.fill(Area::around(point(at), 1.0, 1.0), colour(ink));
        Ok(())
    }

    fn draw_line<S: BackendStyle>(&mut self, a: BackendCoord, b: BackendCoord, style: &S) -> Drawn {
        self.draw_path([a, b], style)
    }

    fn draw_path<S: BackendStyle, I: IntoIterator<Item = BackendCoord>>(
        &mut self,
        path: I,
        style: &S,
    ) -> Drawn {
        stroke(self, &Vec::from_iter(path.into_iter().map(point)), style)
    }

    fn draw_circle<S: BackendStyle>(
        &mut self,
        at: BackendCoord,
        r: u32,
        style: &S,
        fill: bool,
    ) -> Drawn {
        let ((x, y), radius) = (point(at), f64::from(r) / UNITS_A_PIXEL);
        let turns = (0..=24).map(|corner| (TAU * f64::from(corner) / 24.0).sin_cos());
        let corners = Vec::from_iter(turns.map(|(sin, cos)| (x + radius * cos, y + radius * sin)));
        if !fill {
            return stroke(self, &corners, style);
        }
        self.shapes.push((Shape::Polygon(corners), colour(style.color())));
        Ok(())
    }

    /// All of a chart's text has one size. The size that plotters is given only spaces it.
    fn draw_text<S: BackendTextStyle>(&mut self, text: &str, style: &S, at: BackendCoord) -> Drawn {
        let ((x, y), width) = (point(at), SMALL.width(text));
        let left = match style.anchor().h_pos {
            HPos::Left => x,
            HPos::Center => (x - width / 2.0).min(WIDTH - 10.0 - width),
            HPos::Right => x - width,
        };
        // Half of the height that plotters assumes, by which it places a legend's keys.
        let half = 0.4 * style.size() / UNITS_A_PIXEL;
        let middle = match style.anchor().v_pos {
            VPos::Top => y + half,
            VPos::Center => y,
            VPos::Bottom => y - half,
        };
        let style = SMALL.coloured(colour(style.color()));
        self.text([left, left + width], middle, Align::Left, style, text);
        Ok(())
    }
}
