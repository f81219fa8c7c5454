//! A few workloads, with a bar for everyone who ran each.

use super::contest::{CUBLAS, Contest, any, batches_cell, error_cell};
use crate::{
    drawing::{
        bars::{Cell, Segment},
        colour::{BLUE, GREY, ORANGE, PALE_GREY},
        legend::{Key, SPREAD},
        page::Page,
        table::{Group, Panel, Row},
        units::{Unit, bytes, counted, ms, ratio, times},
    },
    schema::{Spread, Timing},
};

/// Which of the optional fields anyone's record has. Each of those gets a panel.
#[derive(Clone, Copy)]
struct Extras {
    error: bool,
    batches: bool,
    workspace: bool,
}

impl Extras {
    fn of(contests: &[Contest]) -> Self {
        Self {
            error: any(contests, |it| it.error.is_some()),
            batches: any(contests, |it| it.same_in_batches.is_some()),
            workspace: any(contests, |it| it.workspace_bytes().is_some()),
        }
    }
}

pub fn groups(contests: &[Contest]) -> Vec<Group> {
    let extras = Extras::of(contests);
    contests.iter().map(|contest| group(contest, extras)).collect()
}

pub fn draw(page: &mut Page, contests: &[Contest]) {
    let has = |test: fn(&Contest) -> bool| contests.iter().any(test);
    let keys = [
        (has(|it| it.ours.is_some()), (Key::Solid(BLUE), "orthostep")),
        (has(|it| !it.peers.is_empty()), (Key::Solid(ORANGE), "best peer")),
        (has(|it| it.peers.len() > 1), (Key::Solid(GREY), "other peers")),
        (has(|it| it.cublas_ms().is_some()), (Key::Solid(PALE_GREY), "matrix products alone")),
        (
            has(|it| it.floor_ms().is_some()),
            (Key::Hatched(GREY), "floor: the least work at full speed"),
        ),
        (any(contests, |it| it.spread_ms.is_some()), SPREAD),
    ];
    page.legend(keys.into_iter().filter_map(|(is_used, key)| is_used.then_some(key)));
    let base = if has(|it| it.ours.is_none()) { "the first row's" } else { "orthostep's" };
    let title = format!("As a multiple of {base}");
    let mut panels =
        vec![Panel::text("Time", ""), Panel::bars(&title, "Shorter is better", Unit::Times, 3.0)];
    let Extras { error, batches, workspace } = Extras::of(contests);
    panels.extend(error.then(|| Panel::text("Error", "against f64")));
    panels.extend(batches.then(|| Panel::text("Batched", "")));
    panels.extend(workspace.then(|| Panel::bars("Workspace", "", Unit::Bytes, 1.0)));
    page.table(&panels, &groups(contests));
}

fn group(contest: &Contest, extras: Extras) -> Group {
    let base = contest.first();
    let share = |time| ratio(time, base.ms.0).unwrap_or(0.0);
    let cells = |time: f64, colour, hatched| {
        let bar = Segment::new(share(time), colour).hatched(hatched);
        vec![Cell::text(ms(time)), Cell::stack(times(time, base.ms.0), [bar])]
    };
    let row = |(place, timing): (usize, &Timing)| {
        let is_best_peer = place == usize::from(contest.ours.is_some());
        let peer_colour = if is_best_peer { ORANGE } else { GREY };
        let colour = if timing.is_ours() { BLUE } else { peer_colour };
        let mut cells = cells(timing.ms.0, colour, false);
        cells[1].spread = timing.spread_ms.map(|it| Spread(it.0.map(share)));
        if timing.ms.0 < base.ms.0 {
            cells[1] = cells[1].clone().verdict("faster than ours", false);
        }
        cells.extend(extras.error.then(|| error_cell(Some(timing))));
        cells.extend(extras.batches.then(|| batches_cell(Some(timing))));
        cells.extend(timing.workspace_bytes().map(|it| Cell::bar(bytes(it), it, colour)));
        Row::new(&timing.peer, cells).strong(timing.is_ours())
    };
    let mut rows: Vec<_> = contest.everyone().enumerate().map(row).collect();
    rows.extend(contest.cublas_ms().map(|it| Row::new(CUBLAS, cells(it, PALE_GREY, false))));
    rows.extend(contest.floor_ms().map(|it| Row::new("floor", cells(it, GREY, true))));
    let runs = base.runs.map(|runs| format!("median of {}", counted(runs.0, "run")));
    let details = contest.size().into_iter().chain(runs).collect();
    Group { name: base.workload.clone(), details, rows }
}
