//! plotters' charts in our style: axes, grids, series and their legends.

use std::{cell::RefCell, iter, rc::Rc};

use plotters::{chart::MeshStyle, prelude::*};

use super::{
    axis::Axis,
    backend::UNITS_A_PIXEL,
    canvas::{Align, Area, Canvas, Point},
    colour::{Colour, FAINT_TEXT, GREY, GRID, TEXT},
    font::{BODY, SMALL},
    units::Unit,
};

/// What the labels of a chart take, left of its area and below it.
pub const Y_LABELS_WIDTH: f64 = 68.0;
pub const X_LABELS_HEIGHT: f64 = 44.0;
pub const LEGEND_PITCH: f64 = 20.0;
/// plotters only passes on the errors of what it draws on.
const CANNOT_FAIL: &str = "drawing on a canvas cannot fail";

type Context = ChartContext<'static, Canvas, Cartesian2d<Axis, Axis>>;
type Element<At> = DynElement<'static, Canvas, At>;

#[derive(Clone, Copy, PartialEq)]
pub enum Pen {
    Line,
    Dashes,
    /// For a level to read the others against.
    ThinLine,
    Dot,
    LargeDot,
    Ring,
    Square,
    Cross,
}

fn units(pixels: f64) -> i32 {
    (pixels * UNITS_A_PIXEL).round() as i32
}

impl Pen {
    /// A series and its key in the legend are both made here, so they cannot differ.
    fn elements<At: Copy + 'static>(self, points: Vec<At>, colour: Colour) -> Vec<Element<At>> {
        let width = |pixels| colour.stroke_width(units(pixels) as u32);
        let each = |make: &dyn Fn(At) -> Element<At>| points.iter().map(|&at| make(at)).collect();
        let square = || Rectangle::new([(-16, -16), (16, 16)], width(1.5));
        match self {
            Self::Line | Self::Dashes if points.len() == 1 => Self::Dot.elements(points, colour),
            Self::Line => LineSeries::new(points, width(3.0)).collect(),
            Self::ThinLine => LineSeries::new(points, width(1.0)).collect(),
            Self::Dashes => {
                let dashes = DashedLineSeries::new(points, units(8.0), units(8.0), width(3.0));
                dashes.into_iter().map(IntoDynElement::into_dyn).collect()
            }
            Self::Dot => each(&|at| Circle::new(at, units(3.5), colour.filled()).into_dyn()),
            Self::LargeDot => each(&|at| Circle::new(at, units(6.0), colour.filled()).into_dyn()),
            Self::Ring => each(&|at| Circle::new(at, units(8.5), width(2.0)).into_dyn()),
            Self::Square => each(&|at| (EmptyElement::at(at) + square()).into_dyn()),
            Self::Cross => each(&|at| Cross::new(at, units(4.5), width(2.0)).into_dyn()),
        }
    }

    fn key(self, (x, y): (i32, i32), colour: Colour) -> Element<(i32, i32)> {
        let is_line = matches!(self, Self::Line | Self::Dashes | Self::ThinLine);
        let offsets: &[f64] = if is_line { &[0.0, 24.0] } else { &[12.0] };
        self.elements(offsets.iter().map(|&it| (x + units(it), y)).collect(), colour).remove(0)
    }
}

pub struct Chart {
    canvas: Rc<RefCell<Canvas>>,
    context: Context,
    keys: Vec<(String, Pen, Colour)>,
}

/// `margins` are the room for labels: left of `area`, above it and below it.
fn context(
    canvas: &Rc<RefCell<Canvas>>,
    area: Area,
    axes: [Axis; 2],
    margins: [f64; 3],
) -> Context {
    let [left, top, bottom] = margins;
    let corner = (units(area.left - left), units(area.top - top));
    let size = (units(area.right) - corner.0, units(area.bottom + bottom) - corner.1);
    ChartBuilder::on(&DrawingArea::from(canvas).shrink(corner, size))
        .y_label_area_size(units(left))
        .top_x_label_area_size(units(top))
        .x_label_area_size(units(bottom))
        .build_cartesian_2d(axes[0], axes[1])
        .expect(CANNOT_FAIL)
}

impl Chart {
    fn bare(area: Area, axes: [Axis; 2], margins: [f64; 3]) -> Self {
        let canvas = Rc::default();
        Self { context: context(&canvas, area, axes, margins), canvas, keys: Vec::new() }
    }

    /// Two labelled axes around `area`, and a title over it.
    pub fn new(area: Area, [x, y]: [Axis; 2], title: &str, x_name: &str) -> Self {
        let mut chart = Self::bare(area, [x, y], [Y_LABELS_WIDTH, 0.0, X_LABELS_HEIGHT]);
        chart.canvas.borrow_mut().text(area.x_range(), area.top - 16.0, Align::Left, BODY, title);
        let y_labels = y.most_ticks(area.bottom - area.top, |_| SMALL.size);
        let mut mesh = chart.mesh(area, x);
        mesh.axis_style(GREY.stroke_width(2)).y_labels(y_labels).x_desc(x_name);
        mesh.draw().expect(CANNOT_FAIL);
        chart
    }

    /// One axis from left to right, with upright grid lines. Its labels, if wanted, go above.
    /// Heights in it run from 0 to 1.
    pub fn strip(area: Area, x: Axis, labelled: bool) -> Self {
        let margins = [0.0, if labelled { 24.0 } else { 0.0 }, 0.0];
        let mut chart = Self::bare(area, [x, Axis::linear(0.0, 1.0, Unit::Plain)], margins);
        chart.mesh(area, x).axis_style(TRANSPARENT).y_labels(0).draw().expect(CANNOT_FAIL);
        chart
    }

    fn mesh(&mut self, area: Area, x: Axis) -> MeshStyle<'static, '_, Axis, Axis, Canvas> {
        let mut mesh = self.context.configure_mesh();
        mesh.max_light_lines(0)
            .bold_line_style(GRID.stroke_width(2))
            .set_all_tick_mark_size(units(5.0))
            .label_style(("", units(SMALL.size), &FAINT_TEXT))
            .x_labels(x.most_ticks(area.right - area.left, |label| SMALL.width(label)));
        mesh
    }

    /// Draws `points`. The legend has each `name` once, even if its series is empty.
    pub fn series(&mut self, name: Option<&str>, pen: Pen, colour: Colour, points: Vec<Point>) {
        self.context.draw_series(pen.elements(points, colour)).expect(CANNOT_FAIL);
        let key = name.map(|name| (name.to_owned(), pen, colour));
        self.keys.extend(key.filter(|key| !self.keys.contains(key)));
    }

    /// plotters puts a legend over its chart's data, so this one has an empty chart to itself.
    pub fn legend(&mut self, area: Area) {
        let mut context = context(&self.canvas, area, [Axis::whole(0, 1); 2], [0.0; 3]);
        for (name, pen, colour) in self.keys.drain(..) {
            let series = context.draw_series(iter::empty::<Pixel<Point>>()).expect(CANNOT_FAIL);
            series.label(SMALL.shorten(&name, area.right - area.left - 36.0));
            series.legend(move |at| pen.key(at, colour));
        }
        let mut legend = context.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).margin(0).legend_area_size(units(32.0));
        // plotters sets lines 1.25 sizes apart.
        legend.label_font(("", units(LEGEND_PITCH / 1.25), &TEXT)).draw().expect(CANNOT_FAIL);
    }

    pub fn draw_on(self, canvas: &mut Canvas) {
        let own = self.canvas.take();
        canvas.shapes.extend(own.shapes);
        canvas.texts.extend(own.texts);
    }
}
