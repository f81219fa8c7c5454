//! Many workloads, with one row each: orthostep against the best of the others.

use super::{
    contest::{Contest, any, batches_cell, error_cell},
    phrases::SHARE_OF_FLOOR,
};
use crate::{
    drawing::{
        bars::Cell,
        colour::{ALARM, BLUE},
        legend::Key,
        page::Page,
        table::{Group, Panel, Row},
        units::{Unit, bytes, ms, percent},
    },
    schema::Timing,
};

/// `rival` is what to call those that orthostep is set against.
pub fn draw(page: &mut Page, contests: &[Contest], rival: &str) {
    let mut sorted = Vec::from_iter(contests);
    sorted.sort_by(|a, b| b.speed_up().unwrap_or(0.0).total_cmp(&a.speed_up().unwrap_or(0.0)));
    let mut panels = Vec::new();
    let mut rows = Vec::from_iter(sorted.iter().map(|it| Row::new(&it.first().workload, [])));
    let mut column = |panel, cell: &dyn Fn(&Contest) -> Cell| {
        panels.push(panel);
        rows.iter_mut().zip(&sorted).for_each(|(row, contest)| row.cells.push(cell(contest)));
    };
    let figure = |text: Option<String>| Cell::text(text.unwrap_or_default());

    if contests.iter().any(|it| it.shape.is_some()) {
        column(Panel::text("Matrices", ""), &|it| figure(it.size()));
    }
    if contests.iter().any(|it| it.speed_up().is_some()) {
        let slower = contests.iter().any(|it| it.speed_up().is_some_and(|it| it < 1.0));
        let keys = [(Key::Solid(BLUE), "orthostep is faster"), (Key::Mark, "the same speed")];
        page.legend(keys.into_iter().chain(slower.then_some((Key::Solid(ALARM), "it is slower"))));
        let other = if any(contests, |it| !it.is_ours()) { "Best peer" } else { "cuBLAS" };
        let title = format!("Speed-up over {rival}");
        column(Panel::bars(&title, "Longer is better", Unit::Times, 1.0), &speed_up);
        column(Panel::text("orthostep", ""), &|it| figure(it.ours.map(|ours| ms(ours.ms.0))));
        column(Panel::text(other, ""), &|it| {
            it.rival.map_or_else(Cell::default, |(name, time)| Cell::text(ms(time)).remark(name))
        });
    } else {
        column(Panel::bars("Time", "Shorter is better", Unit::Ms, 1.0), &|it| {
            let Timing { ms: time, peer, .. } = it.first();
            Cell::bar(ms(time.0), time.0, BLUE).remark(peer)
        });
    }
    let has_errors = any(contests, |it| it.error.is_some());
    if has_errors {
        column(Panel::text("Error", "ours"), &|it| error_cell(it.ours));
        column(Panel::text("Error", "peer's"), &|it| error_cell(it.peers.first().copied()));
    }
    let has_batches = any(contests, |it| it.same_in_batches.is_some());
    if has_batches {
        column(Panel::text("Batched", "ours"), &|it| batches_cell(it.ours));
        column(Panel::text("Batched", "peer's"), &|it| batches_cell(it.peers.first().copied()));
    }
    // The page is not wide enough for these as well.
    if !has_errors && !has_batches {
        if any(contests, |it| it.floor_ms.is_some()) {
            column(Panel::text(SHARE_OF_FLOOR, ""), &|it| {
                figure(it.floor_ms().zip(it.ours).map(|(floor, ours)| percent(floor, ours.ms.0)))
            });
        }
        if any(contests, |it| it.is_ours() && it.workspace_bytes().is_some()) {
            column(Panel::text("Workspace", "orthostep's"), &|it| {
                figure(it.ours.and_then(Timing::workspace_bytes).map(bytes))
            });
        }
    }
    page.table(&panels, &[Group { rows, ..Group::default() }]);
}

fn speed_up(contest: &Contest) -> Cell {
    let Some(it) = contest.speed_up() else { return Cell::text("n/a") };
    Cell::bar(Unit::Times.show(it), it, if it < 1.0 { ALARM } else { BLUE }).mark(Some(1.0))
}
