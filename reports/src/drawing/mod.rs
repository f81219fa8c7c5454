//! The parts that pictures are made of. Lengths are in pixels, from the top left.

pub mod axis;
pub mod bars;
pub mod canvas;
pub mod colour;
pub mod font;
pub mod legend;
pub mod page;
pub mod plot;
pub mod raster;
pub mod table;
pub mod units;
