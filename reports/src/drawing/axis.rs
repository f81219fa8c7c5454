//! Maps values to pixels, and labels round ones.

use plotters::coord::{ranged1d::Ranged, types::RangedCoordf64};

use super::{
    canvas::{Align, Area, Canvas, largest, min_max},
    colour::GRID,
    font::SMALL,
    units::{Unit, significant},
};

#[derive(Clone, Copy)]
enum Spacing {
    Linear,
    /// Linear, with ticks on whole numbers only.
    Whole,
    Logarithmic,
}

#[derive(Clone, Copy)]
pub struct Axis {
    low: f64,
    high: f64,
    spacing: Spacing,
    unit: Unit,
}

impl Axis {
    /// From zero.
    pub fn linear(high: f64, unit: Unit) -> Self {
        let high = if high > 0.0 { high.clamp(1e-30, 1e30) } else { 1.0 };
        Self { low: 0.0, high, spacing: Spacing::Linear, unit }
    }

    /// Around `values`, wherever zero is.
    pub fn spanning(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) =
            min_max(values.map(|value| value.clamp(-1e30, 1e30))).unwrap_or((0.0, 1.0));
        // Wide enough for neighbouring ticks to differ in their four digits.
        let margin = largest([(high - low) * 0.04, high.abs() * 0.01, 1e-12]);
        Self { low: low - margin, high: high + margin, spacing: Spacing::Linear, unit: Unit::Plain }
    }

    /// Equal places for the numbers `first..=last`.
    pub fn whole(first: usize, last: usize) -> Self {
        let (low, high) = (first as f64 - 0.5, last.max(first) as f64 + 0.5);
        Self { low, high, spacing: Spacing::Whole, unit: Unit::Plain }
    }

    /// The decades that hold the positive `values`, but no more than `limits`.
    pub fn logarithmic(values: impl Iterator<Item = f64>, limits: [f64; 2], unit: Unit) -> Self {
        let powers = values.filter(|&v| v > 0.0).map(|v| v.clamp(limits[0], limits[1]).log10());
        let (low, high) = min_max(powers).unwrap_or((0.0, 0.0));
        let (low, high) = (low.floor(), (high + 0.15).max(low.floor() + 1.0));
        Self { low, high, spacing: Spacing::Logarithmic, unit }
    }

    /// Where `value` lies between two ends. A value off the axis lies at its end.
    pub fn place(self, value: f64, [from, to]: [f64; 2]) -> f64 {
        let value = if let Spacing::Logarithmic = self.spacing { value.log10() } else { value };
        from + (to - from) * ((value - self.low) / (self.high - self.low)).clamp(0.0, 1.0)
    }

    fn ticks(self, most: usize) -> Vec<(f64, String)> {
        let most = most.max(2);
        if let Spacing::Logarithmic = self.spacing {
            let powers = self.low as i32..=self.high.floor() as i32;
            let stride = powers.clone().count().div_ceil(most) as i32;
            let tick = |power| match 10_f64.powi(power) {
                value if power < -2 => (value, format!("1e{power}")),
                value => (value, self.label(value, value)),
            };
            return powers.filter(|power| power % stride == 0).map(tick).collect();
        }
        let (divisor, _) = self.unit.suited_to(self.high);
        // plotters looks for round numbers by absolute tolerances, so hand it a range near 1.
        let decade = 10_f64.powf(((self.high - self.low) / divisor).log10().floor());
        let range = self.low / divisor / decade..self.high / divisor / decade;
        let points = RangedCoordf64::from(range).key_points(most).into_iter();
        let mut values: Vec<_> = points.map(|point| (point * 1e6).round() * decade / 1e6).collect();
        if let Spacing::Whole = self.spacing {
            values.retain(|value| (value - value.round()).abs() < 1e-6);
        }
        values.iter().map(|v| (v * divisor, self.label(v * divisor, self.high))).collect()
    }

    fn label(self, value: f64, typical: f64) -> String {
        let (divisor, suffix) = self.unit.suited_to(typical);
        let number = significant(value / divisor, 4);
        let padded = number.contains('.') && !number.contains('e');
        let short =
            if padded { number.trim_end_matches('0').trim_end_matches('.') } else { &number };
        if value == 0.0 { "0".into() } else { format!("{short}{suffix}") }
    }

    /// Upright grid lines over `area`, with their labels at the height `y`.
    pub fn draw_horizontal(self, canvas: &mut Canvas, area: Area, y: f64) {
        let mut free = f64::MIN;
        for (value, label) in self.ticks(((area.right - area.left) / 55.0).max(4.0) as usize) {
            let x = self.place(value, area.x_range());
            canvas.vertical_line(x, area.y_range(), GRID);
            let width = SMALL.width(&label);
            let left = (x - width / 2.0).min(area.right + 12.0 - width);
            if left > free {
                canvas.text([left, left + width], y, Align::Left, SMALL, &label);
                free = left + width + 8.0;
            }
        }
    }

    /// Level grid lines over `area`, with their labels in the `room` to its left.
    pub fn draw_vertical(self, canvas: &mut Canvas, area: Area, room: f64) {
        let mut free = f64::MAX;
        for (value, label) in self.ticks(largest([(area.bottom - area.top) / 24.0, 3.0]) as usize) {
            let y = self.place(value, [area.bottom, area.top]);
            canvas.horizontal_line(area.x_range(), y, GRID);
            if y < free {
                canvas.text([area.left - room, area.left - 6.0], y, Align::Right, SMALL, &label);
                free = y - SMALL.line_height();
            }
        }
    }
}
