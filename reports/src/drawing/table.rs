//! Groups of labelled rows, with a panel of bars for each quantity.
//!
//! Figures and remarks have columns of their own, so that no bar or mark can run into them.

use super::{
    axis::Axis,
    bars::Cell,
    canvas::{Align, Area, largest},
    colour::DIVIDER,
    font::{BODY, HEADING, SMALL, Style},
    page::{CONTENT_X, Page},
    units::Unit,
};

const ROW_HEIGHT: f64 = 22.0;
const PADDING: f64 = 7.0;
const PANEL_GAP: f64 = 28.0;

#[derive(Clone, Copy)]
pub enum Scale {
    /// One labelled axis for all groups.
    Shared(Unit),
    /// The same, but bars beyond this amount are cut short so as not to flatten the rest.
    UpTo(Unit, f64),
    /// An axis that ends at this amount, so that two panels can have the same.
    Fixed(Unit, f64),
    /// Each group fills the width, and the figures stand in for an axis.
    EachGroup,
}

pub struct Panel {
    title: String,
    remark: String,
    scale: Scale,
    /// Its part of the width that is left for bars.
    weight: f64,
}

impl Panel {
    pub fn new(title: &str, remark: &str, scale: Scale, weight: f64) -> Self {
        Self { title: title.into(), remark: remark.into(), scale, weight }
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

pub struct Group {
    pub name: String,
    pub details: Vec<String>,
    pub rows: Vec<Row>,
}

impl Group {
    fn cells(&self, panel: usize) -> impl Iterator<Item = (&Row, &Cell)> {
        self.rows.iter().filter_map(move |row| Some((row, row.cells.get(panel)?)))
    }

    fn max_amount(&self, panel: usize) -> f64 {
        largest(self.cells(panel).map(|(_, cell)| cell.max_amount()))
    }

    fn captions(&self) -> impl Iterator<Item = (Style, &String)> {
        let details = self.details.iter().map(|detail| (SMALL, detail));
        [(HEADING, &self.name)].into_iter().chain(details)
    }
}

/// Where the three parts of a panel's cells go.
struct Columns {
    figure: [f64; 2],
    bar: [f64; 2],
    remark: [f64; 2],
}

fn lay_out(panels: &[Panel], groups: &[Group], [mut left, right]: [f64; 2]) -> Vec<Columns> {
    let widths = |panel| {
        let cells = || groups.iter().flat_map(move |group| group.cells(panel));
        let figures = cells().map(|(row, cell)| row.style().width(&cell.figure) + 8.0);
        let remarks = cells().filter_map(|(_, cell)| cell.remark.as_ref());
        [largest(figures), largest(remarks.map(|(text, style)| style.width(text) + 10.0))]
    };
    let widths: Vec<_> = (0..panels.len()).map(widths).collect();
    let room = right - left - PANEL_GAP * (panels.len() as f64 - 1.0);
    // Only the longest remarks give way. A shortened figure would be a wrong one.
    let wanted = |most: f64| widths.iter().map(|it| it[0] + it[1].min(most)).sum::<f64>();
    let mut limits = (1..=33).rev().map(|tens| 10.0 * f64::from(tens));
    let most = limits.find(|&most| wanted(most) <= 0.8 * room).unwrap_or(0.0);
    let for_bars = (room - wanted(most)).max(0.0);
    let weights = panels.iter().map(|panel| panel.weight).sum::<f64>().max(1.0);
    let mut take = |width: f64| {
        left += width;
        [left - width, left]
    };
    let columns = |(panel, [figure, remark]): (&Panel, [f64; 2])| {
        let figure = take(figure);
        let bar = take(for_bars * panel.weight / weights).map(f64::round);
        let remark = take(remark.min(most));
        take(PANEL_GAP);
        Columns { figure: [figure[0], figure[1] - 8.0], bar, remark: [remark[0] + 10.0, remark[1]] }
    };
    panels.iter().zip(widths).map(columns).collect()
}

impl Page {
    pub fn table(&mut self, panels: &[Panel], groups: &[Group]) {
        self.table_within(CONTENT_X, panels, groups);
    }

    pub fn table_within(&mut self, x_range: [f64; 2], panels: &[Panel], groups: &[Group]) {
        let captions = groups.iter().flat_map(Group::captions);
        let caption_width = largest(captions.map(|(style, text)| style.width(text))).min(230.0);
        let rows = groups.iter().flat_map(|group| &group.rows);
        let label_width = largest(rows.map(|row| row.style().width(&row.label))).min(210.0);
        let caption = [x_range[0], x_range[0] + caption_width];
        let label = [caption[1] + 18.0, caption[1] + 18.0 + label_width];
        let columns = lay_out(panels, groups, [label[1] + 18.0, x_range[1]]);

        // Captions go first, as they decide each group's height, and the grid must lie under bars.
        let mut edges = vec![self.panel_titles(panels, &columns)];
        for group in groups {
            let top = edges[edges.len() - 1] + PADDING;
            let bottom = group
                .captions()
                .fold(top, |y, (style, text)| self.canvas.paragraph(caption, y, 3, style, text));
            edges.push(bottom.max(top + ROW_HEIGHT * group.rows.len() as f64) + PADDING);
        }
        self.y = edges[groups.len()];
        let y_range = [edges[0], self.y];
        let shared: Vec<_> = (panels.iter().zip(&columns).enumerate())
            .map(|(index, (panel, columns))| {
                let reach = largest(groups.iter().map(|group| group.max_amount(index)));
                self.grid(panel.scale, reach, Area::new(columns.bar, y_range))
            })
            .collect();

        for (group, &edge) in groups.iter().zip(&edges) {
            self.canvas.horizontal_line(x_range, edge, DIVIDER);
            for (row, place) in group.rows.iter().zip(0..) {
                let y = edge + PADDING + ROW_HEIGHT * (f64::from(place) + 0.5);
                self.canvas.text(label, y, Align::Left, row.style(), &row.label);
                for (index, (cell, columns)) in row.cells.iter().zip(&columns).enumerate() {
                    let high = shared[index].unwrap_or_else(|| group.max_amount(index));
                    self.cell(cell, columns, y, row.style(), high);
                }
            }
        }
    }

    /// Returns where the rows may start.
    fn panel_titles(&mut self, panels: &[Panel], columns: &[Columns]) -> f64 {
        let bottom = largest(panels.iter().zip(columns).map(|(panel, columns)| {
            // A panel with no bars is only its remarks, so its title stands over them.
            let left = if panel.weight > 0.0 { columns.figure[0] } else { columns.remark[0] };
            let x_range = [left, columns.remark[1]];
            let y = self.canvas.paragraph(x_range, self.y, 2, HEADING, &panel.title);
            self.canvas.paragraph(x_range, y, 3, SMALL, &panel.remark)
        }));
        let has_axis = panels.iter().any(|panel| !matches!(panel.scale, Scale::EachGroup));
        bottom.max(self.y) + if has_axis { 26.0 } else { 6.0 }
    }

    /// Draws a panel's axis if it has one, and returns where that ends.
    fn grid(&mut self, scale: Scale, reach: f64, area: Area) -> Option<f64> {
        let (unit, high) = match scale {
            Scale::Shared(unit) => (unit, reach * 1.02),
            Scale::UpTo(unit, most) => (unit, reach.min(most) * 1.02),
            Scale::Fixed(unit, high) => (unit, high * 1.02),
            Scale::EachGroup => return None,
        };
        if high > 0.0 {
            Axis::linear(high, unit).draw_horizontal(&mut self.canvas, area, area.top - 11.0);
        }
        Some(high)
    }

    fn cell(&mut self, cell: &Cell, columns: &Columns, y: f64, style: Style, high: f64) {
        self.canvas.text(columns.figure, y, Align::Right, style, &cell.figure);
        let area = Area::new(columns.bar, [y - ROW_HEIGHT / 2.0, y + ROW_HEIGHT / 2.0]);
        cell.draw_bar(&mut self.canvas, area, Axis::linear(high, Unit::Plain), high);
        if let Some((remark, style)) = &cell.remark {
            self.canvas.text(columns.remark, y, Align::Left, *style, remark);
        }
    }
}
