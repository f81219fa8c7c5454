//! A drawn page and its file name.

use crate::drawing::canvas::Canvas;

pub struct Picture {
    pub name: String,
    pub canvas: Canvas,
}
