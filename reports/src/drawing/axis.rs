//! The range of an axis and its labels, in the form that plotters' charts take.

use std::ops::Range;

use plotters::coord::{
    ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter},
    types::{RangedCoordf64, RangedCoordi64},
};

use super::{
    canvas::{largest, min_max},
    units::{Unit, significant},
};

#[derive(Clone, Copy, PartialEq)]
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

/// 1, 2, 5, 10, 20 and so on, from 1e-15.
fn round_numbers() -> impl DoubleEndedIterator<Item = f64> {
    (-15..=15).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power)))
}

impl Axis {
    pub fn linear(low: f64, high: f64, unit: Unit) -> Self {
        let (low, high) = (low.max(-1e30), high.min(1e30));
        let high = if high - low > 1e-30 { high } else { low + 1.0 };
        Self { low, high, spacing: Spacing::Linear, unit }
    }

    /// Around `values`, wherever zero is.
    pub fn spanning(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) = min_max(values.map(|it| it.clamp(-1e30, 1e30))).unwrap_or((0.0, 1.0));
        // Wide enough for neighbouring ticks to differ in their four digits.
        let margin = largest([(high - low) * 0.04, high.abs() * 0.01, 1e-12]);
        Self::linear(low - margin, high + margin, Unit::Plain)
    }

    /// Equal places for the numbers `first..=last`.
    pub fn whole(first: usize, last: usize) -> Self {
        let (low, high) = (first as f64 - 0.2, last.max(first) as f64 + 0.2);
        Self { low, high, spacing: Spacing::Whole, unit: Unit::Plain }
    }

    /// Between round numbers around the positive `values`, as far as those are within `limits`.
    pub fn logarithmic(values: impl Iterator<Item = f64>, limits: [f64; 2], unit: Unit) -> Self {
        let values = values.filter(|&it| it > 0.0).map(|it| it.clamp(limits[0], limits[1]));
        let (least, most) = min_max(values).unwrap_or((1.0, 1.0));
        let low = round_numbers().rfind(|&it| it < 0.99 * least).unwrap_or(least);
        let high = round_numbers().find(|&it| it > 1.01 * most).unwrap_or(most);
        Self { low, high, spacing: Spacing::Logarithmic, unit }
    }

    /// Where `value` lies between two ends. A value off the axis lies at its end.
    pub fn place(self, value: f64, [from, to]: [f64; 2]) -> f64 {
        let scaled = |it: f64| if self.spacing == Spacing::Logarithmic { it.ln() } else { it };
        let [low, value, high] =
            [self.low, value.clamp(self.low, self.high), self.high].map(scaled);
        from + (to - from) * (value - low) / (high - low)
    }

    /// How many ticks to ask for in `pixels`: plotters itself lets their labels collide.
    pub fn most_ticks(self, pixels: f64, label_size: impl Fn(&str) -> f64) -> usize {
        let half = |value| label_size(&self.format_ext(&value)) / 2.0;
        let place = |value| self.place(value, [0.0, pixels]);
        let apart = |&[a, b]: &[f64; 2]| place(b) - place(a) >= half(a) + half(b) + 14.0;
        (2..=11)
            .rfind(|&most: &usize| self.key_points(most).array_windows().all(apart))
            .unwrap_or(0)
    }
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, &value: &f64, (from, to): (i32, i32)) -> i32 {
        self.place(value, [from.into(), to.into()]).round() as i32
    }

    fn range(&self) -> Range<f64> {
        self.low..self.high
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let (most, Self { low, high, .. }) = (hint.max_num_points(), *self);
        match self.spacing {
            _ if most == 0 => Vec::new(),
            Spacing::Whole => {
                let whole = RangedCoordi64::from(low.ceil() as i64..high as i64);
                whole.key_points(most).into_iter().map(|it| it as f64).collect()
            }
            // plotters marks only powers of ten, and many of our ranges hold one or none.
            Spacing::Logarithmic => {
                let every = |n| round_numbers().step_by(n).filter(|it| (low..=high).contains(it));
                let mut choices = [1, 3, 9, 15].into_iter().map(|n| Vec::from_iter(every(n)));
                choices.find(|ticks| ticks.len() <= most).unwrap_or_default()
            }
            // Round in the unit shown, and near 1, since plotters' tolerances are absolute.
            Spacing::Linear => {
                let (divisor, _) = self.unit.suited_to(high);
                let scale = divisor * 10_f64.powf(((high - low) / divisor).log10().floor());
                let points = RangedCoordf64::from(low / scale..high / scale).key_points(most);
                points.into_iter().map(|it| (it * 1e6).round() / 1e6 * scale).collect()
            }
        }
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, &value: &f64) -> String {
        let typical = if self.spacing == Spacing::Logarithmic { value } else { self.high };
        let (divisor, suffix) = self.unit.suited_to(typical);
        match significant(value / divisor, 4) {
            number if value == 0.0 => number,
            number if number.contains('e') || !number.contains('.') => {
                number.replace(".0e", "e") + suffix
            }
            number => number.trim_end_matches('0').trim_end_matches('.').to_owned() + suffix,
        }
    }
}
