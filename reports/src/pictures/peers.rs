//! Our time beside the peers' and the floor, for each workload.

use super::phrases::short_name;
use crate::{
    drawing::{
        bars::{Cell, Segment},
        canvas::Canvas,
        colour::{BLUE, GREY, ORANGE, PALE_GREY},
        legend::{Key, SPREAD},
        page::{Origin, Page},
        table::{Group, Panel, Row, Scale},
        units::{Unit, bytes, counted, ms, percent, ratio, times},
    },
    records::{Entry, distinct, grouped},
    schema::{Spread, Timing},
};

/// One very slow peer would otherwise squeeze the close contests into a few pixels.
const LONGEST_BAR: f64 = 3.0;

pub fn orthogonalize(entries: &[Entry<Timing>]) -> Canvas {
    draw("Time to orthogonalise a batch of matrices", entries)
}

pub fn step(entries: &[Entry<Timing>]) -> Canvas {
    draw("Time of a whole optimizer step", entries)
}

/// Everyone's record of one workload.
struct Contest<'a> {
    ours: Option<&'a Timing>,
    /// Fastest first.
    peers: Vec<&'a Timing>,
}

impl<'a> Contest<'a> {
    fn new(mut peers: Vec<&'a Timing>) -> Self {
        let ours = peers.iter().position(|it| it.is_ours()).map(|place| peers.remove(place));
        peers.sort_by(|a, b| a.ms.0.total_cmp(&b.ms.0));
        Self { ours, peers }
    }

    fn speed_up(&self) -> Option<f64> {
        ratio(self.peers.first()?.ms.0, self.ours?.ms.0).filter(|&it| it > 0.0)
    }

    fn everyone(&self) -> Vec<&'a Timing> {
        self.ours.into_iter().chain(self.peers.iter().copied()).collect()
    }

    fn group(&self) -> Group {
        let everyone = self.everyone();
        let base = everyone[0];
        let share = |ms| ratio(ms, base.ms.0).unwrap_or(0.0);
        let time = |amount: f64, colour| Cell::bar(ms(amount), share(amount), colour);
        let floor = everyone.iter().find_map(|it| it.floor_ms).map(|floor| floor.0);
        let row = |(place, timing): (usize, &&Timing)| {
            let is_best_peer = place == usize::from(self.ours.is_some());
            let peer_colour = if is_best_peer { ORANGE } else { GREY };
            let colour = if timing.is_ours() { BLUE } else { peer_colour };
            let spread = timing.spread_ms.map(|it| Spread(it.0.map(share)));
            let mut time = time(timing.ms.0, colour).spread(spread);
            if place > 0 {
                let ahead = timing.ms.0 < base.ms.0;
                let note = if ahead { ", faster than ours" } else { "" };
                time = time.verdict(times(timing.ms.0, base.ms.0) + note, !ahead);
            }
            let workspace = timing.workspace_bytes().map(|it| Cell::bar(bytes(it), it, colour));
            let cells: Vec<_> = [time].into_iter().chain(workspace).collect();
            Row::new(&timing.peer, cells).strong(timing.is_ours())
        };
        let mut rows: Vec<_> = everyone.iter().enumerate().map(row).collect();
        // Where cuBLAS ran as a peer, a second bar of nearly the same work would add nothing.
        if let Some(products) =
            base.cublas_ms.filter(|_| everyone.iter().all(|it| it.peer != "cublas"))
        {
            let cell = time(products.0, PALE_GREY).remark(times(products.0, base.ms.0));
            rows.push(Row::new("cuBLAS, products only", [cell]));
        }
        if let Some(floor) = floor {
            let cell = Cell::stack(ms(floor), [Segment::new(share(floor), GREY).hatched(true)]);
            rows.push(Row::new("floor", [cell.remark(times(floor, base.ms.0))]));
        }
        let details = [
            self.speed_up().map(|it| format!("speed-up {} on the best peer", Unit::Times.show(it))),
            self.ours.is_none().then(|| format!("not run by orthostep; 1× is {}", base.peer)),
            self.ours
                .and(floor)
                .map(|it| format!("{} of the floor's speed", percent(it, base.ms.0))),
            base.runs.map(|runs| format!("median of {}", counted(runs.0, "run"))),
        ];
        Group {
            name: base.workload.clone(),
            details: details.into_iter().flatten().collect(),
            rows,
        }
    }
}

fn finding(contests: &[Contest]) -> String {
    let compared: Vec<_> =
        contests.iter().filter_map(|it| Some((it.speed_up()?, it.ours?))).collect();
    let Some((least, worst)) = compared.iter().min_by(|a, b| a.0.total_cmp(&b.0)) else {
        return "No workload was run by both orthostep and a peer.".into();
    };
    let mean = (compared.iter().map(|it| it.0.ln()).sum::<f64>() / compared.len() as f64).exp();
    format!(
        "orthostep runs at {} the speed of the best peer (geometric mean), and is ahead on {} of \
         {}. Its worst is {}, on {}.",
        Unit::Times.show(mean),
        compared.iter().filter(|it| it.0 > 1.0).count(),
        counted(compared.len(), "workload"),
        Unit::Times.show(*least),
        short_name(&worst.workload),
    )
}

fn draw(title: &str, entries: &[Entry<Timing>]) -> Canvas {
    let origin = Origin::of(entries);
    // Peers run in an order of their own, so let ours decide.
    let mut timings: Vec<&Timing> = entries.iter().map(|it| &**it).collect();
    timings.sort_by_key(|it| !it.is_ours());
    let workloads = grouped(timings, |it| it.workload.clone());
    let contests: Vec<_> = workloads.into_iter().map(Contest::new).collect();
    let mut page = Page::of_one_run(title, &finding(&contests), &origin);
    if origin.runs() == [None] && contests.iter().any(|it| it.speed_up().is_some()) {
        page.warn("RUN UNKNOWN: these records name no run, so the ratios may span several.");
    }
    let mut keys = vec![(Key::Solid(BLUE), "orthostep")];
    let most_peers = contests.iter().map(|it| it.peers.len()).max().unwrap_or(0);
    let peers = [(Key::Solid(ORANGE), "best peer"), (Key::Solid(GREY), "other peers")];
    keys.extend(peers.into_iter().take(most_peers));
    page.legend(keys.into_iter().chain([(Key::Hatched(GREY), "floor, worked out"), SPREAD]));

    let remark = format!("As a multiple of orthostep's; shorter is better. Cut at {LONGEST_BAR}×");
    let mut panels = vec![Panel::new("Time", &remark, Scale::UpTo(Unit::Times, LONGEST_BAR), 2.6)];
    if entries.iter().any(|it| it.workspace_bytes().is_some()) {
        let remark = "Beyond weights, gradients and state";
        panels.push(Panel::new("Workspace", remark, Scale::Shared(Unit::Bytes), 1.0));
    }
    page.table(&panels, &contests.iter().map(Contest::group).collect::<Vec<_>>());
    let method = "Times are measured: the median of back-to-back runs after a warm-up. The floor \
                  is not: it is the larger of the fewest operations and the fewest bytes, at the \
                  card's sustained rates.";
    let ours = entries.iter().filter(|it| it.is_ours());
    let kernels = distinct(ours.flat_map(|it| it.kernels.iter().flatten().map(String::as_str)));
    page.finish(&[("Method", method), ("Kernels", &kernels.join(", "))], &origin)
}
