//! Printed tables. Each cell is given with its column's heading.

use std::fmt::Display;

use comfy_table::{CellAlignment, Table, presets};

/// Numbers are aligned to the right, and text to the left.
#[derive(Default)]
pub(super) struct Row {
    columns: Vec<(&'static str, CellAlignment)>,
    cells: Vec<String>,
}

impl Row {
    pub fn text(self, heading: &'static str, value: impl Display) -> Self {
        self.cell(heading, CellAlignment::Left, value)
    }

    pub fn number(self, heading: &'static str, value: impl Display) -> Self {
        self.cell(heading, CellAlignment::Right, value)
    }

    /// With this many decimals, or a dash for `None`.
    pub fn fixed(self, title: &'static str, value: impl Into<Option<f64>>, places: usize) -> Self {
        self.number(title, value.into().map_or("-".into(), |value| format!("{value:.places$}")))
    }

    pub fn mib(self, heading: &'static str, bytes: usize) -> Self {
        self.number(heading, mib(bytes))
    }

    fn cell(mut self, title: &'static str, alignment: CellAlignment, value: impl Display) -> Self {
        self.columns.push((title, alignment));
        self.cells.push(value.to_string());
        self
    }
}

/// `None` if there are no rows. The headings are the first row's.
pub(super) fn render(rows: &[Row]) -> Option<String> {
    let (columns, mut table) = (&rows.first()?.columns, Table::new());
    table.load_preset(presets::NOTHING).set_header(columns.iter().map(|&(heading, _)| heading));
    table.add_rows(rows.iter().map(|row| &row.cells));
    for (column, &(_, alignment)) in table.column_iter_mut().zip(columns) {
        column.set_padding((0, 2)).set_cell_alignment(alignment);
    }
    Some(table.trim_fmt())
}

pub(super) fn mib(bytes: usize) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 20))
}
