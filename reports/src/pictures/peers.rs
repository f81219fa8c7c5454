//! Our time beside the peers', for each workload.

use super::{
    contest::{CUBLAS, Contest, any},
    entrants,
    phrases::{FLOOR, range, short_name},
    speed_ups,
};
use crate::{
    drawing::{
        canvas::Canvas,
        page::{Origin, Page},
        table::{PADDING, ROW_HEIGHT},
        units::{Unit, counted, significant},
    },
    records::{Entry, distinct, grouped},
    schema::Timing,
};

/// What a screen leaves for a table. If a row for everyone takes more, each workload gets one.
const TABLE_HEIGHT: f64 = 740.0;

pub fn orthogonalize(entries: &[Entry<Timing>]) -> Canvas {
    let mut contests = contests(entries);
    let looked_up = contests.iter_mut().map(Contest::look_up_shape).filter(|&it| it).count();
    let note =
        "Where a record gives no shape, it is that of the benchmark's workload of that name.";
    let note = if looked_up > 0 { note } else { "" };
    draw("Time to orthogonalise a batch of matrices", entries, contests, note)
}

pub fn step(entries: &[Entry<Timing>]) -> Canvas {
    draw("Time of a whole optimizer step", entries, contests(entries), "")
}

fn contests<'a>(entries: &'a [Entry<Timing>]) -> Vec<Contest<'a>> {
    // Peers run in an order of their own, so let ours decide.
    let mut timings: Vec<&Timing> = entries.iter().map(|it| &**it).collect();
    timings.sort_by_key(|it| !it.is_ours());
    grouped(timings, |it| it.workload.clone()).into_iter().map(Contest::new).collect()
}

fn draw(
    title: &str,
    entries: &[Entry<Timing>],
    mut contests: Vec<Contest>,
    shapes: &str,
) -> Canvas {
    let origin = Origin::of(entries);
    let peers = distinct(entries.iter().filter(|it| !it.is_ours()).map(|it| &it.peer));
    let rival = match peers[..] {
        [] => {
            contests.iter_mut().for_each(|it| it.rival = it.cublas_ms().map(|ms| (CUBLAS, ms)));
            "cuBLAS's products alone".into()
        }
        [only] => short_name(only),
        _ => "the best peer".into(),
    };
    let finding = speed(&contests, &rival) + &errors(entries);
    let mut page = Page::of_one_run(title, &finding, &origin);
    let is_raced = |it: &Contest| it.ours.is_some() && !it.peers.is_empty();
    if origin.runs() == [None] && contests.iter().any(is_raced) {
        page.warn("RUN UNKNOWN: these records name no run, so the ratios may span several.");
    }
    warn(&mut page, "NOT FINITE: the result of", entries, |it| matches!(it.error, Some(None)));
    warn(&mut page, "BATCHING changes the bits of", entries, |it| {
        it.same_in_batches == Some(false)
    });

    let heights = entrants::groups(&contests).into_iter().map(|it| it.rows.len().max(2) as f64);
    let height: f64 = heights.map(|rows| rows * ROW_HEIGHT + 2.0 * PADDING).sum();
    let shows_everyone = height <= TABLE_HEIGHT || contests.len() == 1;
    if shows_everyone {
        entrants::draw(&mut page, &contests);
    } else {
        speed_ups::draw(&mut page, &contests, &rival);
    }

    let mut method = "Times are measured: the median of runs after a warm-up.".to_owned();
    if any(&contests, |it| it.workspace_bytes().is_some()) {
        method += " Workspace is memory beyond weights, gradients and state.";
    }
    let floor = if any(&contests, |it| it.floor_ms.is_some()) { FLOOR } else { "" };
    let peers = Vec::from_iter(peers.iter().map(|it| it.as_str())).join(", ");
    let ours = entries.iter().filter(|it| it.is_ours());
    let kernels = distinct(ours.flat_map(|it| it.kernels.iter().flatten().map(String::as_str)));
    let notes = [
        ("Method", method.as_str()),
        ("Floor", floor),
        ("Shapes", shapes),
        ("Peers", if shows_everyone { "" } else { &peers }),
        ("Kernels", &kernels.join(", ")),
    ];
    page.finish(&notes, &origin)
}

fn speed(contests: &[Contest], rival: &str) -> String {
    let compared: Vec<_> =
        contests.iter().filter_map(|it| Some((it.speed_up()?, it.ours?))).collect();
    let Some((least, worst)) = compared.iter().min_by(|a, b| a.0.total_cmp(&b.0)) else {
        return "No workload was run by both orthostep and a peer.".into();
    };
    let mean = (compared.iter().map(|it| it.0.ln()).sum::<f64>() / compared.len() as f64).exp();
    let mut finding = format!("orthostep runs at {} the speed of {rival}", Unit::Times.show(mean));
    if compared.len() > 1 {
        finding += &format!(
            " (geometric mean), and is ahead on {} of {}. Its worst is {},",
            compared.iter().filter(|it| it.0 > 1.0).count(),
            counted(compared.len(), "workload"),
            Unit::Times.show(*least),
        );
    }
    finding += &format!(" on {}.", short_name(&worst.workload));
    match contests.len() - compared.len() {
        0 => finding,
        rest => {
            format!("{finding} Not compared, for want of a time: {}.", counted(rest, "workload"))
        }
    }
}

fn errors(entries: &[Entry<Timing>]) -> String {
    let side = |name, is_ours| {
        let timings = entries.iter().filter(|it| it.is_ours() == is_ours);
        let errors = Vec::from_iter(timings.filter_map(|it| Some(it.error??.0)));
        let is_known = !errors.is_empty();
        is_known.then(|| format!("{name} {}", range(errors, |it| significant(it, 2))))
    };
    match Vec::from_iter(side("orthostep", true).into_iter().chain(side("peers", false))) {
        sides if sides.is_empty() => String::new(),
        sides => format!(" Error against f64: {}.", sides.join(", ")),
    }
}

/// Names everyone with a record that `is_bad`, since a table may show only the fastest peer.
fn warn(page: &mut Page, what: &str, entries: &[Entry<Timing>], is_bad: fn(&Timing) -> bool) {
    let bad = grouped(entries.iter().filter(|it| is_bad(it)), |it| it.peer.clone());
    let names =
        Vec::from_iter(bad.iter().map(|all| {
            format!("{} on {}", short_name(&all[0].peer), counted(all.len(), "workload"))
        }));
    if !names.is_empty() {
        page.warn(&format!("{what} {}.", names.join(", ")));
    }
}
