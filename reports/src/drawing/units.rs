//! Numbers as a reader wants them.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Bytes,
    Ms,
    Ns,
    /// A multiple of something else.
    Times,
    Percent,
    Plain,
}

impl Unit {
    /// The divisor and suffix that suit numbers about as large as `value`.
    pub fn suited_to(self, value: f64) -> (f64, &'static str) {
        let ladder = |base: f64, suffixes: &[&'static str]| {
            let mut rungs =
                suffixes.iter().zip(0..8).map(|(&name, power)| (base.powi(power), name));
            rungs.rfind(|(divisor, _)| value.abs() >= *divisor).unwrap_or((1.0, suffixes[0]))
        };
        match self {
            Self::Bytes => ladder(1024.0, &[" B", " KiB", " MiB", " GiB", " TiB", " PiB"]),
            Self::Ns => ladder(1000.0, &[" ns", " µs", " ms", " s"]),
            Self::Ms => (1.0, " ms"),
            Self::Times => (1.0, "×"),
            Self::Percent => (1.0, "%"),
            Self::Plain => (1.0, ""),
        }
    }

    pub fn show(self, value: f64) -> String {
        let (divisor, suffix) = self.suited_to(value);
        let value = value / divisor;
        let number = match self {
            Self::Ms => significant(value, 4),
            Self::Bytes | Self::Plain | Self::Ns if value.fract() == 0.0 => significant(value, 1),
            _ => significant(value, 3),
        };
        number + suffix
    }
}

pub fn bytes(value: f64) -> String {
    Unit::Bytes.show(value)
}

pub fn ms(value: f64) -> String {
    Unit::Ms.show(value)
}

/// At least `digits` significant digits, with an exponent only where that is much shorter.
pub fn significant(value: f64, digits: i32) -> String {
    if value == 0.0 {
        return "0".into();
    }
    if !(1e-3..1e7).contains(&value.abs()) {
        return format!("{value:.1e}");
    }
    // What rounds up to 10 has a digit fewer after the point than what stays below.
    let rounded = value.abs() / (1.0 - 0.5 * 10_f64.powi(-digits));
    let decimals = (digits - 1 - rounded.log10().floor() as i32).max(0) as usize;
    let plain = format!("{:.decimals$}", value.abs());
    let (whole, fraction) = plain.split_at(plain.find('.').unwrap_or(plain.len()));
    format!("{}{}{fraction}", if value < 0.0 { "−" } else { "" }, with_commas(whole))
}

fn with_commas(digits: &str) -> String {
    match digits.len().checked_sub(3) {
        None | Some(0) => digits.into(),
        Some(split) => format!("{},{}", with_commas(&digits[..split]), &digits[split..]),
    }
}

/// "1 rank", "1,024 ranks".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", with_commas(&count.to_string()), if count == 1 { "" } else { "s" })
}

/// `None` where there is nothing to divide by.
pub fn ratio(value: f64, base: f64) -> Option<f64> {
    Some(value / base).filter(|ratio| ratio.is_finite())
}

pub fn times(value: f64, base: f64) -> String {
    ratio(value, base).map_or("n/a".into(), |ratio| Unit::Times.show(ratio))
}

pub fn percent(part: f64, whole: f64) -> String {
    match ratio(100.0 * part, whole) {
        None => "n/a".into(),
        Some(share) if share > 0.0 && share < 0.1 => "<0.1%".into(),
        Some(share) if share < 1.0 => significant(share, 1) + "%",
        Some(share) => significant(share, 2) + "%",
    }
}

/// The signed change from `before` to `after`.
pub fn change(before: f64, after: f64) -> String {
    let sign = if after < before { '−' } else { '+' };
    match ratio((after - before).abs(), before.abs()) {
        _ if after == before => "same".into(),
        None => "from 0".into(),
        Some(share) => format!("{sign}{}%", significant((100.0 * share).clamp(0.001, f64::MAX), 2)),
    }
}
