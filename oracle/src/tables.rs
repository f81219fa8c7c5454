//! The published coefficient tables. The engine has a copy of its own, which the sweep tests
//! against this one.

/// The (a, b, c) of each step's polynomial a·x + b·x³ + c·x⁵.
#[derive(Clone, Debug)]
pub enum Table {
    /// Keller Jordan's one row, repeated.
    Classic,
    /// Jiacheng You's five rows.
    Quintic,
    /// The Polar Express (arXiv 2505.16932), evaluated at x / 1.05.
    PolarExpress,
    /// The caller's rows. Past their end the last is repeated.
    Custom(Vec<[f64; 3]>),
}

const CLASSIC: [f64; 3] = [3.4445, -4.7750, 2.0315];
const QUINTIC: [[f64; 3]; 5] = [
    [4.0848, -6.8946, 2.9270],
    [3.9505, -6.3029, 2.6377],
    [3.7418, -5.5913, 2.3037],
    [2.8769, -3.1427, 1.2046],
    [2.8366, -3.0525, 1.2012],
];
const POLAR_EXPRESS: [[f64; 3]; 5] = [
    [8.287212, -23.595887, 17.300387],
    [4.107059, -2.947850, 0.544843],
    [3.948691, -2.908902, 0.551819],
    [3.318420, -2.488488, 0.510049],
    [2.300652, -1.668904, 0.418807],
];
/// (15x - 10x³ + 3x⁵) / 8, which the five-row tables go on with.
const CONVERGING: [f64; 3] = [15.0 / 8.0, -10.0 / 8.0, 3.0 / 8.0];

impl Table {
    /// One row for each step.
    ///
    /// # Panics
    /// If a custom table has no rows.
    pub fn rows(&self, steps: usize) -> Vec<[f64; 3]> {
        // The divisors are 1.05, its cube and its fifth power.
        let with_margin = |[a, b, c]: [f64; 3]| [a / 1.05, b / 1.157625, c / 1.2762815625];
        let (first, rest) = match self {
            Self::Classic => (Vec::new(), CLASSIC),
            Self::Quintic => (QUINTIC.to_vec(), CONVERGING),
            Self::PolarExpress => (POLAR_EXPRESS.map(with_margin).to_vec(), CONVERGING),
            Self::Custom(rows) => (rows.clone(), *rows.last().expect("a table has rows")),
        };
        first.into_iter().chain(std::iter::repeat(rest)).take(steps).collect()
    }

    /// Where the Gram method restarts unless the caller says otherwise: after step 2, and then
    /// after every third step for the classic and quintic tables, or every second for the others.
    pub fn default_restarts(&self, steps: usize) -> Vec<usize> {
        let period = match self {
            Self::Classic | Self::Quintic => 3,
            Self::PolarExpress | Self::Custom(_) => 2,
        };
        (2..steps).step_by(period).collect()
    }
}
