//! Says what the colours and marks of bars stand for. plotters' legends cannot run across a page.

use super::{
    bars,
    canvas::{Align, Area, Canvas, Point},
    colour::{Colour, TEXT},
    font::BODY,
    page::{CONTENT_X, Page},
};

#[derive(Clone, Copy)]
pub enum Key {
    Solid(Colour),
    Hatched(Colour),
    /// The vertical mark that bars are read against.
    Mark,
    Spread,
}

pub const SPREAD: (Key, &str) = (Key::Spread, "10th to 90th percentile");

impl Key {
    fn draw(self, canvas: &mut Canvas, centre: Point) {
        let swatch = Area::around(centre, 18.0, 14.0);
        match self {
            Self::Solid(colour) => canvas.fill(swatch, colour),
            Self::Hatched(colour) => canvas.hatch(swatch, colour),
            Self::Mark => canvas.fill(Area::around(centre, 2.0, 18.0), TEXT),
            Self::Spread => bars::whisker(canvas, swatch.x_range(), centre.1),
        }
    }
}

impl Page {
    /// Keys from left to right, on as many lines as they need.
    pub fn legend(&mut self, keys: impl IntoIterator<Item = (Key, impl AsRef<str>)>) {
        let mut x = CONTENT_X[0];
        for (key, label) in keys {
            let width = 26.0 + BODY.width(label.as_ref()).min(420.0);
            if x + width > CONTENT_X[1] {
                (x, self.y) = (CONTENT_X[0], self.y + 24.0);
            }
            let y = self.y + 12.0;
            key.draw(&mut self.canvas, (x + 10.0, y));
            self.canvas.text([x + 26.0, x + width], y, Align::Left, BODY, label.as_ref());
            x += width + 22.0;
        }
        self.y += 38.0;
    }
}
