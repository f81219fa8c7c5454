//! Groups of labelled rows, with a panel for each quantity. All bars of a panel share one axis.
//!
//! Figures and remarks have columns of their own, so that no bar or mark can run into them.

use super::{
    axis::Axis,
    bars::Cell,
    canvas::{Align, Area, largest},
    chart::Chart,
    colour::{DIVIDER, GREY_TINT},
    font::{BODY, HEADING, SMALL, Style},
    page::{CONTENT_X, Page},
    units::Unit,
};

pub const ROW_HEIGHT: f64 = 22.0;
pub const PADDING: f64 = 7.0;
const GAP: f64 = 22.0;
const LEAST_BAR_WIDTH: f64 = 200.0;
/// Beyond this many rows, stripes help the eye along each.
const MOST_PLAIN_ROWS: usize = 8;

pub struct Panel {
    title: String,
    remark: String,
    unit: Unit,
    /// Its part of the width that is left for bars.
    weight: f64,
    /// Amounts that its axis includes, whatever the bars are.
    includes: [f64; 2],
}

impl Panel {
    pub fn bars(title: &str, remark: &str, unit: Unit, weight: f64) -> Self {
        Self { title: title.into(), remark: remark.into(), unit, weight, includes: [0.0; 2] }
    }

    /// Only figures and remarks.
    pub fn text(title: &str, remark: &str) -> Self {
        Self::bars(title, remark, Unit::Plain, 0.0)
    }

    pub fn including(self, includes: [f64; 2]) -> Self {
        Self { includes, ..self }
    }

    /// What its title needs, wrapped.
    fn least_width(&self) -> f64 {
        let wrapped = |(style, text): (Style, &String)| {
            largest(text.split(' ').map(|word| style.width(word))).max(0.6 * style.width(text))
        };
        let titles = [(HEADING, &self.title), (SMALL, &self.remark)];
        if self.weight > 0.0 { 0.0 } else { largest(titles.map(wrapped)) }
    }
}

pub struct Row {
    pub label: String,
    pub strong: bool,
    /// One for each panel, or fewer.
    pub cells: Vec<Cell>,
}

impl Row {
    pub fn new(label: impl Into<String>, cells: impl Into<Vec<Cell>>) -> Self {
        Self { label: label.into(), strong: false, cells: cells.into() }
    }

    pub fn strong(self, strong: bool) -> Self {
        Self { strong, ..self }
    }

    fn style(&self) -> Style {
        Style { bold: self.strong, ..BODY }
    }
}

#[derive(Default)]
pub struct Group {
    pub name: String,
    pub details: Vec<String>,
    pub rows: Vec<Row>,
}

impl Group {
    fn captions(&self) -> impl Iterator<Item = (Style, &String)> {
        let details = self.details.iter().map(|detail| (SMALL, detail));
        [(HEADING, &self.name)].into_iter().chain(details)
    }
}

fn cells(groups: &[Group], panel: usize) -> impl Iterator<Item = (&Row, &Cell)> {
    let rows = groups.iter().flat_map(|group| &group.rows);
    rows.filter_map(move |row| Some((row, row.cells.get(panel)?)))
}

/// Where the three parts of a panel's cells go.
struct Columns {
    figure: [f64; 2],
    bar: [f64; 2],
    remark: [f64; 2],
}

/// Where the groups' captions, the rows' labels and the panels go.
fn lay_out(panels: &[Panel], groups: &[Group]) -> ([[f64; 2]; 2], Vec<Columns>) {
    let captions = groups.iter().flat_map(Group::captions).map(|(style, it)| style.width(it));
    let labels = groups.iter().flat_map(|it| &it.rows).map(|row| row.style().width(&row.label));
    let names = [largest(captions).min(230.0), largest(labels)];
    let widths = Vec::from_iter((0..panels.len()).map(|panel| {
        let figures = cells(groups, panel).map(|(row, cell)| row.style().width(&cell.figure));
        let remarks = cells(groups, panel).filter_map(|(_, cell)| cell.remark.as_ref());
        [largest(figures), largest(remarks.map(|(text, style)| style.width(text)))]
    }));
    let weights: f64 = panels.iter().map(|panel| panel.weight).sum();
    // Lays out with no name or remark wider than `most`. A shortened figure would be a wrong one.
    let place = |most: f64, for_bars: f64| {
        let mut x = CONTENT_X[0];
        let mut take = |width: f64, gap: f64| {
            let left = x;
            x += if width > 0.0 { width + gap } else { 0.0 };
            [left, left + width]
        };
        let names = names.map(|width| take(width.min(most), GAP));
        let columns =
            Vec::from_iter(panels.iter().zip(&widths).map(|(panel, &[figure, remark])| {
                let figure = take(figure, 8.0);
                let bar = take(for_bars * panel.weight / weights.max(1.0), 8.0).map(f64::round);
                let title = panel.least_width() - (bar[1] - figure[0]) + 1.0;
                let remark = take(remark.min(most).max(title).max(0.0), 8.0);
                take(GAP - 8.0, 0.0);
                Columns { figure, bar, remark }
            }));
        (CONTENT_X[1] + GAP - x, (names, columns))
    };
    let least = if weights > 0.0 { LEAST_BAR_WIDTH } else { 0.0 };
    let mut limits = (9..=42).rev().map(|tens| 10.0 * f64::from(tens));
    let most = limits.find(|&most| place(most, least).0 >= 0.0).unwrap_or(90.0);
    place(most, (least + place(most, least).0).max(0.0)).1
}

impl Page {
    pub fn table(&mut self, panels: &[Panel], groups: &[Group]) {
        let ([caption, label], columns) = lay_out(panels, groups);
        let top = self.panel_titles(panels, &columns);
        self.y = top;
        // Captions decide each group's height, and the grid must lie under the bars.
        let mut rows = Vec::new();
        for group in groups {
            self.canvas.horizontal_line(CONTENT_X, self.y, DIVIDER);
            let mut y = self.y + PADDING;
            let bottom = group
                .captions()
                .fold(y, |y, (style, text)| self.canvas.paragraph(caption, y, 3, style, text));
            for (place, row) in group.rows.iter().enumerate() {
                let y_range = [y, y + ROW_HEIGHT];
                if group.rows.len() > MOST_PLAIN_ROWS && place % 2 == 1 {
                    self.canvas.fill(Area::new([label[0], CONTENT_X[1]], y_range), GREY_TINT);
                }
                rows.push((row, y_range));
                y += ROW_HEIGHT;
            }
            self.y = bottom.max(y) + PADDING;
        }
        let axes =
            Vec::from_iter(panels.iter().zip(&columns).enumerate().map(|(i, (panel, it))| {
                let amounts = cells(groups, i).flat_map(|(_, cell)| cell.amounts());
                self.grid(panel, amounts, Area::new(it.bar, [top, self.y]))
            }));
        for (row, y_range) in rows {
            let y = y_range[0] + ROW_HEIGHT / 2.0;
            self.canvas.text(label, y, Align::Left, row.style(), &row.label);
            for ((cell, columns), &axis) in row.cells.iter().zip(&columns).zip(&axes) {
                self.canvas.text(columns.figure, y, Align::Right, row.style(), &cell.figure);
                cell.draw_bar(&mut self.canvas, Area::new(columns.bar, y_range), axis);
                if let Some((remark, style)) = &cell.remark {
                    self.canvas.text(columns.remark, y, Align::Left, *style, remark);
                }
            }
        }
    }

    /// Returns where the rows may start.
    fn panel_titles(&mut self, panels: &[Panel], columns: &[Columns]) -> f64 {
        largest(panels.iter().zip(columns).map(|(panel, columns)| {
            let x_range = [columns.figure[0], columns.remark[1]];
            let y = self.canvas.paragraph(x_range, self.y, 3, HEADING, &panel.title);
            let y = self.canvas.paragraph(x_range, y, 3, SMALL, &panel.remark);
            y + if panel.weight > 0.0 { 26.0 } else { 6.0 }
        }))
        .max(self.y)
    }

    /// The axis that holds `amounts`, drawn if the panel has bars.
    fn grid(&mut self, panel: &Panel, amounts: impl Iterator<Item = f64>, area: Area) -> Axis {
        let [low, high] =
            amounts.fold(panel.includes, |[low, high], it| [low.min(it), high.max(it)]);
        let axis = Axis::linear(1.02 * low, 1.02 * high, panel.unit);
        if high > low && area.right > area.left {
            Chart::strip(area, axis, true).draw_on(&mut self.canvas);
        }
        axis
    }
}
