//! Measures, shortens, wraps and outlines text in the embedded font.
//!
//! This uses `ab_glyph` directly. plotters' wrapper of it drops each glyph's side bearing and snaps
//! it to a whole pixel, which spaces small letters unevenly, and it cannot tell of a missing glyph.

use std::sync::LazyLock;

use ab_glyph::{Font, FontRef, PxScale, point};

use super::colour::{Colour, FAINT_TEXT, TEXT};

static FACES: LazyLock<[FontRef<'static>; 2]> = LazyLock::new(|| {
    let regular: &[u8] = include_bytes!("../../fonts/Inter-Regular.otf");
    let bold = include_bytes!("../../fonts/Inter-SemiBold.otf");
    [regular, bold].map(|bytes| FontRef::try_from_slice(bytes).expect("the embedded font is valid"))
});

#[derive(Clone, Copy, Debug)]
pub struct Style {
    /// The height of an em.
    pub size: f64,
    pub bold: bool,
    pub colour: Colour,
}

pub const TITLE: Style = Style { size: 26.0, bold: true, colour: TEXT };
pub const LEAD: Style = Style { size: 17.0, bold: false, colour: TEXT };
pub const HEADING: Style = Style { size: 15.0, bold: true, colour: TEXT };
pub const BODY: Style = Style { size: 14.0, bold: false, colour: TEXT };
pub const SMALL: Style = Style { size: 13.0, bold: false, colour: FAINT_TEXT };

impl Style {
    pub const fn coloured(self, colour: Colour) -> Self {
        Self { colour, ..self }
    }

    pub const fn strong(self) -> Self {
        Self { bold: true, ..self }
    }

    pub fn line_height(self) -> f64 {
        (self.size * 1.4).round()
    }

    fn face(self) -> &'static FontRef<'static> {
        &FACES[usize::from(self.bold)]
    }

    fn pixels_per_unit(self) -> f64 {
        self.size / self.face().units_per_em().map_or(1000.0, f64::from)
    }

    fn advance(self, letter: char) -> f64 {
        let face = self.face();
        f64::from(face.h_advance_unscaled(face.glyph_id(letter))) * self.pixels_per_unit()
    }

    /// A letter that the font lacks becomes its code, so that different names still look different.
    fn printable(self, text: &str) -> Vec<char> {
        let mut letters = Vec::new();
        for letter in text.chars() {
            match self.face().glyph_id(letter).0 {
                _ if letter.is_whitespace() => letters.push(' '),
                0 => letters.extend(format!("[{:04X}]", u32::from(letter)).chars()),
                _ => letters.push(letter),
            }
        }
        letters
    }

    pub fn width(self, text: &str) -> f64 {
        self.printable(text).into_iter().map(|letter| self.advance(letter)).sum()
    }

    fn fitting<'a>(self, letters: impl Iterator<Item = &'a char>, room: f64) -> usize {
        // The slack lets text fit in a column of exactly its own measured width.
        let mut left = room + 0.01;
        let fits = |letter: &&char| {
            left -= self.advance(**letter);
            left >= 0.0
        };
        letters.take_while(fits).count()
    }

    /// Cuts from the middle, because long names tend to differ at their ends.
    pub fn shorten(self, text: &str, room: f64) -> String {
        let letters = self.printable(text);
        if self.fitting(letters.iter(), room) == letters.len() {
            return letters.into_iter().collect();
        }
        let half = (room - self.advance('…')) / 2.0;
        if half < 0.0 {
            return String::new();
        }
        let head = &letters[..self.fitting(letters.iter(), half)];
        let tail = &letters[letters.len() - self.fitting(letters.iter().rev(), half)..];
        head.iter().chain(&['…']).chain(tail).collect()
    }

    pub fn wrap(self, text: &str, room: f64, most_lines: usize) -> Vec<String> {
        let letters = self.printable(text);
        let mut rest = &letters[..];
        let mut lines = Vec::new();
        while !rest.is_empty() {
            let fitting = self.fitting(rest.iter(), room).max(1);
            if fitting == rest.len() || lines.len() + 1 >= most_lines {
                lines.push(self.shorten(&String::from_iter(rest), room));
                break;
            }
            let space = rest[..=fitting].iter().rposition(|&letter| letter == ' ');
            let joint = || rest[..fitting].iter().rposition(|letter| "-_/".contains(*letter));
            let end = space.or_else(joint).map_or(fitting, |place| place + 1);
            lines.push(String::from_iter(&rest[..end]).trim_end().to_owned());
            rest = &rest[end..];
        }
        lines
    }

    /// Calls `ink` with each pixel's coverage, for text whose capitals are centred on `middle`.
    pub fn outline(self, text: &str, left: f64, middle: f64, mut ink: impl FnMut(i32, i32, f32)) {
        let face = self.face();
        let scale = PxScale::from(face.height_unscaled() * self.pixels_per_unit() as f32);
        let baseline = (middle + 0.36 * self.size).round() as f32;
        let mut pen = left;
        for letter in text.chars() {
            let glyph = face.glyph_id(letter);
            // Half pixels space evenly enough, and repeat often enough for the PNG to compress.
            let position = point((pen * 2.0).round() as f32 / 2.0, baseline);
            if let Some(shape) = face.outline_glyph(glyph.with_scale_and_position(scale, position))
            {
                let corner = shape.px_bounds().min;
                shape
                    .draw(|x, y, c| ink(corner.x as i32 + x as i32, corner.y as i32 + y as i32, c));
            }
            pen += self.advance(letter);
        }
    }
}
