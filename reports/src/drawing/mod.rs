//! The parts that pictures are made of. Lengths are in pixels, from the top left.

pub mod axis;
mod backend;
pub mod bars;
pub mod canvas;
pub mod chart;
pub mod colour;
pub mod font;
pub mod legend;
pub mod page;
pub mod raster;
pub mod table;
pub mod units;
