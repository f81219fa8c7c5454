//! Turns a canvas into the bytes of a PNG file.

use std::{cmp::Reverse, collections::HashMap, error::Error};

use plotters::prelude::{BitMapBackend, Color, DrawingBackend};

use super::canvas::{Canvas, Shape, WIDTH};

/// Beyond this a picture is no use to a reader, and takes hundreds of megabytes to draw.
const MAX_HEIGHT: f64 = 16_000.0;
/// plotters does not smooth the edges of polygons, so shapes are drawn at twice the size.
const OVERSAMPLING: usize = 2;
/// Fewer shades at the edges of letters look the same, and compress far better.
const TEXT_SHADES: f32 = 7.0;

type DrawResult<T> = Result<T, Box<dyn Error>>;

pub fn png(canvas: &Canvas) -> DrawResult<Vec<u8>> {
    if canvas.height > MAX_HEIGHT {
        let height = canvas.height;
        return Err(format!("it would be {height:.0} pixels tall: draw fewer records").into());
    }
    let (width, height) = (WIDTH as u32, canvas.height.ceil() as u32);
    let mut pixels = shrink(&draw_shapes(canvas, width, height)?, width as usize);
    draw_text(canvas, BitMapBackend::with_buffer(&mut pixels, (width, height)))?;
    let (palette, indices) = index(pixels.as_chunks().0);

    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, width, height);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_palette(palette.as_flattened());
    encoder.set_compression(png::Compression::High);
    // Filters predict a byte from its neighbours, which means nothing for palette indices.
    encoder.set_filter(png::Filter::NoFilter);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&indices)?;
    writer.finish()?;
    Ok(file)
}

fn draw_shapes(canvas: &Canvas, width: u32, height: u32) -> DrawResult<Vec<u8>> {
    let size = (width * OVERSAMPLING as u32, height * OVERSAMPLING as u32);
    let mut pixels = vec![u8::MAX; size.0 as usize * size.1 as usize * 3];
    let mut backend = BitMapBackend::with_buffer(&mut pixels, size);
    let fine = |length: f64| (length * OVERSAMPLING as f64).round() as i32;
    for (shape, colour) in &canvas.shapes {
        match shape {
            Shape::Rectangle(area) => {
                // On whole pixels, so that edges stay sharp.
                let [left, top, right, bottom] =
                    [area.left, area.top, area.right, area.bottom].map(|edge| fine(edge.round()));
                if left < right && top < bottom {
                    backend.draw_rect((left, top), (right, bottom), colour, true)?;
                }
            }
            Shape::Polygon(corners) => {
                backend.fill_polygon(corners.iter().map(|&(x, y)| (fine(x), fine(y))), colour)?;
            }
        }
    }
    drop(backend);
    Ok(pixels)
}

/// Averages each square of four pixels.
fn shrink(fine: &[u8], width: usize) -> Vec<u8> {
    let row_bytes = width * OVERSAMPLING * 3;
    let mut pixels = Vec::with_capacity(fine.len() / OVERSAMPLING.pow(2));
    for rows in fine.chunks_exact(row_bytes * OVERSAMPLING) {
        let (upper, lower) = rows.split_at(row_bytes);
        for (a, b) in upper.as_chunks::<6>().0.iter().zip(lower.as_chunks::<6>().0) {
            let sum = |c: usize| a[c] as u16 + a[c + 3] as u16 + b[c] as u16 + b[c + 3] as u16;
            pixels.extend_from_slice(&[(sum(0) / 4) as u8, (sum(1) / 4) as u8, (sum(2) / 4) as u8]);
        }
    }
    pixels
}

fn draw_text(canvas: &Canvas, mut backend: BitMapBackend) -> DrawResult<()> {
    let mut dots = Vec::new();
    for text in &canvas.texts {
        let middle = (text.area.top + text.area.bottom) / 2.0;
        text.style.outline(&text.words, text.area.left, middle, |x, y, coverage| {
            dots.push(((x, y), (coverage.min(1.0) * TEXT_SHADES).round() / TEXT_SHADES));
        });
        for (place, coverage) in dots.drain(..).filter(|&(_, coverage)| coverage > 0.0) {
            backend.draw_pixel(place, text.style.colour.mix(coverage.into()).to_backend_color())?;
        }
    }
    Ok(())
}

/// A palette of the commonest 256 colours, and each pixel's nearest entry.
fn index(pixels: &[[u8; 3]]) -> (Vec<[u8; 3]>, Vec<u8>) {
    let runs: Vec<_> = pixels.chunk_by(|a, b| a == b).map(|run| (run[0], run.len())).collect();
    let mut counts = HashMap::new();
    for &(colour, length) in &runs {
        *counts.entry(colour).or_insert(0) += length;
    }
    let mut colours: Vec<_> = counts.keys().copied().collect();
    colours.sort_by_key(|colour| (Reverse(counts[colour]), *colour));
    let palette = colours[..colours.len().min(256)].to_vec();
    let nearest = |colour: [u8; 3]| {
        let distance = |entry: &[u8; 3]| -> u32 {
            entry.iter().zip(colour).map(|(a, b)| u32::from(a.abs_diff(b)).pow(2)).sum()
        };
        (0..palette.len()).min_by_key(|&place| distance(&palette[place])).unwrap_or(0) as u8
    };
    let places: HashMap<_, _> = colours.iter().map(|&colour| (colour, nearest(colour))).collect();
    let mut indices = Vec::with_capacity(pixels.len());
    for (colour, length) in runs {
        indices.resize(indices.len() + length, places[&colour]);
    }
    (palette, indices)
}
