//! Fits a table of coefficients, as the Polar Express does (Amsel, Persson, Musco and Gower,
//! arXiv 2505.16932). Each row is the quintic that is nearest to 1 on the range that the last one leaves.

use crate::Result;
use crate::inspect::require;

/// No row is fitted to values below this share of its largest. A row that reached lower would dip
/// so near to zero in the middle that rounding could change a value's sign. The figure is the paper's.
const CUSHION: f64 = 0.024_073_274_241_827_61;
/// On a range as narrow as this, the flattest quintic is as near to 1 as f32 can tell.
const NARROW: f64 = 5e-3;
/// The exchange converges quadratically, and needs about six.
const EXCHANGES: usize = 30;

type Row = [f64; 3];

/// Rows for singular values from `lower` to 1. Each takes its input divided by `margin`, so that a
/// value that rounding has pushed past the top of its range does not diverge.
pub fn fit(lower: f64, steps: usize, margin: f64) -> Result<Vec<Row>> {
    require("--fit", lower, (1e-12..1.0).contains(&lower), "from 1e-12, and below 1")?;
    require("--fit-margin", margin, (1.0..=2.0).contains(&margin), "from 1 to 2")?;
    let (mut low, mut high, mut rows) = (lower, 1.0, Vec::new());
    for _ in 0..steps {
        let row = shrunk(minimax((low / high).max(CUSHION)), high);
        // The ends of the whole range go equally far below and above 1.
        let scale = 2.0 / (value(row, low) + value(row, high));
        let row = row.map(|it| it * scale);
        low = value(row, low).min(1.0);
        high = 2.0 - low;
        rows.push(shrunk(row, margin));
    }
    Ok(rows)
}

fn powers(x: f64) -> Row {
    [x, x.powi(3), x.powi(5)]
}

fn value(row: Row, x: f64) -> f64 {
    row.iter().zip(powers(x)).map(|(coefficient, power)| coefficient * power).sum()
}

/// The row of x ↦ p(x / divisor).
fn shrunk(row: Row, divisor: f64) -> Row {
    std::array::from_fn(|term| row[term] / powers(divisor)[term])
}

/// Remez's exchange on the range from `low` to 1. The best quintic is as low at `low` as in its dip,
/// and as high at its peak as at 1. Each turn makes that hold at two guesses, and then moves them
/// to the peak and the dip that this gives.
fn minimax(low: f64) -> Row {
    if 1.0 - low < NARROW {
        return shrunk([1.875, -1.25, 0.375], low.midpoint(1.0));
    }
    let (mut peak, mut dip, mut row) = ((3.0 * low + 1.0) / 4.0, (low + 3.0) / 4.0, [0.0; 3]);
    for _ in 0..EXCHANGES {
        // The row is at right angles to both differences, so it is along their cross product.
        let [s, t]: [Row; 2] = [(low, dip), (peak, 1.0)]
            .map(|(x, y)| std::array::from_fn(|term| powers(x)[term] - powers(y)[term]));
        row = [(1, 2), (2, 0), (0, 1)].map(|(i, j)| s[i] * t[j] - s[j] * t[i]);
        let scale = 2.0 / (value(row, low) + value(row, 1.0));
        row = row.map(|it| it * scale);
        // The slope a + 3b·x² + 5c·x⁴ is zero at both.
        let [a, b, c] = row;
        let root = (9.0 * b * b - 20.0 * a * c).sqrt();
        [peak, dip] = [-root, root].map(|root| ((root - 3.0 * b) / (10.0 * c)).sqrt());
    }
    row
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;
    use crate::{Coefficients, Iteration};

    #[test]
    fn five_steps_from_a_thousandth_are_the_polar_express() {
        let published =
            Iteration { coefficients: Coefficients::PolarExpress, ..Iteration::default() };
        let fitted = fit(1e-3, 5, 1.05).unwrap().concat();
        // The engine's copy has six decimals.
        approx::assert_abs_diff_eq!(&fitted[..], &published.rows().concat()[..], epsilon = 5e-7);
    }

    #[rstest]
    fn a_long_table_takes_its_whole_range_to_one(
        #[values(1e-12, 1e-3, 0.5, 0.994, 0.999_999)] lower: f64,
    ) {
        let rows = fit(lower, 100, 1.01).unwrap();
        for x in (0..=1000).map(|index| lower.powf(f64::from(index) / 1000.0)) {
            let end = rows.iter().fold(x, |x, &row| value(row, x));
            assert!((end - 1.0).abs() < 1e-5, "{x} ends at {end}");
        }
    }
}
