//! Which candidate iterations are worth their cost.

use crate::schema::Ranking;

/// Costs are sums of floating-point numbers, and the same sum may come in another order.
const COST_SLACK: f64 = 1.0 + 1e-9;

/// A candidate that diverged on no matrix.
#[derive(Clone, Copy)]
pub struct Finisher<'a> {
    pub candidate: &'a Ranking,
    pub gflop: f64,
    pub distance: f64,
}

pub struct Standings<'a> {
    /// Nearest to the polar factor first. Among equals the cheaper, and then the default.
    pub finishers: Vec<Finisher<'a>>,
    pub diverged: Vec<&'a Ranking>,
    pub default: Option<&'a Ranking>,
}

impl<'a> Standings<'a> {
    pub fn new(candidates: &[&'a Ranking]) -> Self {
        let finish = |&candidate: &&'a Ranking| {
            Some(Finisher { candidate, gflop: candidate.gflop.0, distance: candidate.distance()? })
        };
        let mut finishers = Vec::from_iter(candidates.iter().filter_map(finish));
        finishers.sort_by(|a, b| {
            let by_figures = a.distance.total_cmp(&b.distance).then(a.gflop.total_cmp(&b.gflop));
            by_figures.then(b.candidate.default.cmp(&a.candidate.default))
        });
        let diverged = candidates.iter().copied().filter(|it| it.distance().is_none()).collect();
        Self { finishers, diverged, default: candidates.iter().copied().rfind(|it| it.default) }
    }

    /// The nearest of those that cost no more than the default, or of all if there is no default.
    pub fn winner(&self) -> Option<Finisher<'a>> {
        let budget = self.default.map_or(f64::INFINITY, |it| it.gflop.0 * COST_SLACK);
        self.finishers.iter().copied().find(|it| it.gflop <= budget)
    }

    /// Those that nothing of the same cost or less beats, cheapest first.
    pub fn frontier(&self) -> Vec<Finisher<'a>> {
        let is_beaten = |it: &Finisher| {
            let mut nearer = self.finishers.iter().take_while(|other| other.distance < it.distance);
            nearer.any(|other| other.gflop <= it.gflop * COST_SLACK)
        };
        let mut frontier =
            Vec::from_iter(self.finishers.iter().copied().filter(|it| !is_beaten(it)));
        frontier.sort_by(|a, b| a.gflop.total_cmp(&b.gflop));
        frontier
    }
}
