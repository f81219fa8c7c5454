//! Colours that stay apart under the common kinds of colour blindness.
//!
//! The strong ones are Okabe and Ito's, the muted ones Paul Tol's.

pub use plotters::style::RGBColor as Colour;

const fn hex(rgb: u32) -> Colour {
    let [_, red, green, blue] = rgb.to_be_bytes();
    Colour(red, green, blue)
}

pub const BACKGROUND: Colour = hex(0xffffff);
pub const TEXT: Colour = hex(0x1b1f24);
pub const FAINT_TEXT: Colour = hex(0x57606a);
pub const DIVIDER: Colour = hex(0xd5dae0);
pub const GRID: Colour = hex(0xe8ebee);
pub const GREY_TINT: Colour = hex(0xf4f5f7);
pub const PALE_GREY: Colour = hex(0xc9ced4);
pub const GREY: Colour = hex(0x9099a3);

pub const BLUE: Colour = hex(0x0072b2);
pub const ORANGE: Colour = hex(0xe69f00);
/// Vermilion, darkened to be legible as text. It always comes with words that say the same.
pub const ALARM: Colour = hex(0xb84400);
pub const ALARM_TINT: Colour = hex(0xfdeadd);
pub const BLUE_TINT: Colour = hex(0xe2f0f9);

pub const INDIGO: Colour = hex(0x332288);
pub const CYAN: Colour = hex(0x88ccee);
pub const TEAL: Colour = hex(0x44aa99);
pub const GREEN: Colour = hex(0x117733);
pub const OLIVE: Colour = hex(0x999933);
pub const SAND: Colour = hex(0xddcc77);
pub const ROSE: Colour = hex(0xcc6677);
pub const WINE: Colour = hex(0x882255);
pub const PURPLE: Colour = hex(0xaa4499);

/// In an order that puts dark beside light.
pub const SERIES: [Colour; 9] = [INDIGO, CYAN, GREEN, SAND, ROSE, WINE, TEAL, PURPLE, OLIVE];

/// For lines and dots, which have to be darker than bars.
pub const CURVES: [Colour; 9] = [BLUE, ORANGE, GREEN, PURPLE, TEAL, WINE, OLIVE, INDIGO, ROSE];
