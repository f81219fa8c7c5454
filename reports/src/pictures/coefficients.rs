//! A colour and a short name for each table of coefficients in a picture.

use crate::{
    drawing::{
        colour::{CURVES, Colour, GREY},
        font::SMALL,
    },
    records::distinct,
};

/// A table that is written out in rows is wider, and two of them may differ only in the middle.
const WIDEST_NAME: f64 = 150.0;

pub struct Tables<'a> {
    /// The best, as many as there are colours. They are sorted by name, so that a table keeps its
    /// colour from one input to the next.
    coloured: Vec<&'a str>,
    numbered: Vec<&'a str>,
}

impl<'a> Tables<'a> {
    pub fn new(best_first: impl Iterator<Item = &'a str>) -> Self {
        let mut coloured = distinct(best_first);
        let numbered: Vec<_> =
            coloured.iter().copied().filter(|it| SMALL.width(it) > WIDEST_NAME).collect();
        coloured.truncate(CURVES.len());
        coloured.sort_by_key(|&it| (numbered.contains(&it), it));
        Self { coloured, numbered }
    }

    pub fn colour(&self, table: &str) -> Colour {
        self.coloured.iter().position(|&it| it == table).map_or(GREY, |place| CURVES[place])
    }

    pub fn name(&self, table: &str) -> String {
        let number = self.numbered.iter().position(|&it| it == table);
        number.map_or(table.into(), |place| format!("table {}", place + 1))
    }

    /// What a legend calls the table's colour.
    pub fn key(&self, table: &str) -> String {
        if self.coloured.contains(&table) { self.name(table) } else { "other tables".into() }
    }

    /// Footnotes that spell out the numbered tables, among those with a colour and those `named`.
    pub fn notes(&self, named: &[&str]) -> Vec<(String, &'a str)> {
        let is_seen = |it: &&&str| self.coloured.contains(it) || named.contains(it);
        self.numbered.iter().filter(is_seen).map(|&table| (self.name(table), table)).collect()
    }
}
