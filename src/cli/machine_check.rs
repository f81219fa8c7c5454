//! What `orthostep doctor --ranks` runs and prints.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::output::{Output, count, note};
use super::progress::Progress;
use super::table::{Row, mib};
use crate::lab::bench::{Timing, exchange};
use crate::lab::launch::{RankConfig, RankRunner, TransportKind};
use crate::lab::model::Model;
use crate::lab::parity::{ParityCheck, ParityTarget, Sweep};
use crate::{Layout, Options, Result, Settings};

/// No parity case starts after this, which leaves the rest of the minute to the timing.
const PARITY_TIME: Duration = Duration::from_secs(15);

#[derive(Serialize)]
struct Record {
    ranks: usize,
    gpus: usize,
    backend: String,
    transport: String,
    against: &'static str,
    parity: Vec<Verdict>,
    #[serde(flatten)]
    times: exchange::Record,
}

#[derive(Serialize)]
struct Verdict {
    layout: String,
    equal: bool,
    digest: String,
    mismatch: Option<String>,
}

/// The leader gets the record's line, and whether every parity case was equal.
pub(super) fn check_machine(
    config: &RankConfig,
    runner: &RankRunner,
    ranks: usize,
    output: Output,
) -> Result<Option<(String, bool)>> {
    let (layouts, target) = (layouts(ranks)?, ParityTarget::for_device(&runner.device)?);
    let progress =
        |what| if runner.is_leader() { Progress::doing(what) } else { Progress::hidden() };
    let checking = progress("checking parity");
    let parity = check_parity(runner, &layouts, target)?;
    drop(checking);
    // This is printed first, so that it is not lost if a rank fails during the timing.
    print_parity(&parity, target, output);

    let _timing = progress("timing a step");
    let times = exchange::measure(runner, &layouts[0])?;
    if !runner.is_leader() {
        return Ok(None);
    }
    let own_gpus = usize::from(runner.device.gpu().is_some());
    let record = Record {
        ranks,
        gpus: runner.process.as_ref().map_or(own_gpus, |process| process.gpus),
        backend: config.backend.to_string(),
        transport: config.transport.to_string(),
        against: if target == ParityTarget::Oracle { "oracle" } else { "single" },
        parity,
        times,
    };
    print_times(&record, config.transport, output);
    let line = output.measured("doctor", &runner.device, &record);
    Ok(Some((line, record.parity.iter().all(|case| case.equal))))
}

/// Layouts that take all the ranks, with shards, flat shards and replicas. The first is the one timed.
fn layouts(ranks: usize) -> Result<Vec<Layout>> {
    let replicated = match ranks {
        1 => return Ok(vec!["single".parse()?]),
        4.. if ranks.is_multiple_of(2) => format!("hsdp2x{}", ranks / 2),
        _ => format!("dp{ranks}"),
    };
    [format!("fsdp{ranks}"), format!("zero{ranks}"), replicated]
        .iter()
        .map(|it| it.parse())
        .collect()
}

/// Only the leader gets verdicts.
fn check_parity(
    runner: &RankRunner,
    layouts: &[Layout],
    target: ParityTarget,
) -> Result<Vec<Verdict>> {
    let (options, settings) = (Options::default(), Settings::default());
    let sweep = Sweep { model: Model::load("tiny-moe")?, options, settings, steps: 2, seed: 0 };
    let mut check = ParityCheck::new(&sweep, runner, target);
    let (mut verdicts, started) = (Vec::new(), Instant::now());
    for (index, layout) in layouts.iter().enumerate() {
        if index > 0 && runner.broadcast(started.elapsed() > PARITY_TIME)? {
            if runner.is_leader() {
                note(format!("left out for lack of time: orthostep parity --layouts {layout}"));
            }
            continue;
        }
        verdicts.extend(check.run(&sweep.case(layout))?.map(|result| Verdict {
            layout: layout.to_string(),
            equal: result.mismatch.is_none(),
            digest: result.digest,
            mismatch: result.mismatch.map(|mismatch| mismatch.to_string()),
        }));
    }
    Ok(verdicts)
}

fn print_parity(verdicts: &[Verdict], target: ParityTarget, output: Output) {
    let heading = match target {
        ParityTarget::Oracle => "bits against the oracle",
        ParityTarget::SingleRank => "bits against one rank on this card",
    };
    output.table(verdicts.iter().map(|Verdict { layout, equal, digest, .. }| {
        let result = if *equal { "equal" } else { "DIFFERENT" };
        Row::default().text("layout", layout).text(heading, result).text("digest", &digest[..12])
    }));
    for Verdict { layout, mismatch, .. } in verdicts {
        mismatch.iter().for_each(|mismatch| output.text(format!("{layout}: {mismatch}")));
    }
}

fn print_times(record: &Record, transport: TransportKind, output: Output) {
    let Record { ranks, gpus, backend, times, .. } = record;
    let exchange::Record { layout, matrices, shape: [rows, columns], kernels, step, exchange } =
        times;
    let row = |name, Timing { ms, spread_ms: [low, high], .. }| {
        let row = Row::default().text("timed", name).fixed("median ms", ms, 3);
        row.fixed("10th percentile", low, 3).fixed("90th", high, 3)
    };
    let parts = exchange
        .iter()
        .flat_map(|it| [row("computing alone", it.compute), row("exchanges alone", it.alone)]);
    output.text("");
    output.table([row("step", *step)].into_iter().chain(parts));
    output.text(format!("\nmodel: {matrices} matrices of {rows}x{columns} under {layout}"));
    output.text(format!("ran: {} on {backend}, transport {transport}", count(*ranks, "rank")));
    output.text(format!("products: {}", kernels.join(", ")));
    if let Some(exchange::Overlap { sent_bytes, gb_s, hidden, .. }) = exchange {
        let sent = mib(*sent_bytes);
        output
            .text(format!("bandwidth: {gb_s:.3} GB/s from a rank, which sends {sent} MiB a step"));
        output.text(match hidden {
            Some(share) => format!("hidden: {:.0}% of the exchanges' time", 100.0 * share),
            None => "hidden: unknown, since the times vary by more than the exchanges take".into(),
        });
    }
    let caveat = match *gpus {
        0 => "This ran on CPUs".into(),
        gpus if gpus < *ranks => format!("The ranks share {}", count(gpus, "GPU")),
        _ if *ranks == 1 => "One rank exchanges nothing".into(),
        _ if transport == TransportKind::Tcp => "The bytes went through the rendezvous".into(),
        _ => return output.text("Each rank has a GPU of its own."),
    };
    output.text(format!("{caveat}, so these times say nothing of a cluster."));
}
