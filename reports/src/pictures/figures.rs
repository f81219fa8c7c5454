//! What a comparison shows of each job.

use super::phrases::{SHARE_OF_FLOOR, basis};
use crate::{
    drawing::units::{
        Unit::{self, Bytes, Ms, Ns, Percent, Plain, Times},
        ratio,
    },
    schema::{Job, Source, Spread, Stream, total_ms},
};

pub struct Figure {
    pub name: &'static str,
    pub unit: Unit,
    pub value: Option<f64>,
    pub spread: Option<Spread>,
}

fn figure(name: &'static str, unit: Unit, value: impl Into<Option<f64>>) -> Figure {
    Figure { name, unit, value: value.into(), spread: None }
}

fn time(ms: impl Into<Option<f64>>, spread: impl Into<Option<Spread>>) -> Figure {
    Figure { spread: spread.into(), ..figure("Time", Ms, ms) }
}

/// The same names in the same order for every record of a job. The first that a record has
/// matters most, and is better the lower it is.
pub fn figures(job: &Job) -> Vec<Figure> {
    match job {
        Job::Oracle(_) | Job::Parity(_) => Vec::new(),
        Job::Orthogonalize(it) | Job::Step(it) => {
            vec![
                time(it.ms.0, it.spread_ms),
                figure("Workspace", Bytes, it.workspace_bytes()),
                figure("Error against f64", Plain, it.error.flatten().map(|error| error.0)),
            ]
        }
        Job::Offload(it) => vec![
            time(it.ms.0, it.spread_ms),
            figure("Link alone", Ms, it.link_ms.0),
            figure("Staging", Bytes, it.staging_bytes.0),
        ],
        Job::Segments(it) => {
            vec![figure("Cursor", Ns, it.cursor_ns.0), figure("Snapshot", Ns, it.snapshot_ns.0)]
        }
        Job::Memory(it) => {
            let card = |source| it.fullest(source).map(|(rank, ledger)| rank.device_bytes(ledger));
            vec![
                figure("Fullest card, forecast", Bytes, card(Source::Forecast)),
                figure("Fullest card, by its ledger", Bytes, card(Source::Measured)),
                figure("Pinned a host, forecast", Bytes, it.most_pinned_bytes(Source::Forecast)),
            ]
        }
        Job::Host(it) => vec![
            figure("Resident over pinned", Times, it.ratio),
            figure("Pinned", Bytes, it.pinned_bytes.0),
        ],
        Job::Pinning(it) => vec![
            figure("Time to pin", Ms, it.pinned_ms.0),
            figure("Ordinary time", Ms, it.ordinary_ms.0),
            figure("Resident when pinned", Bytes, it.pinned_resident_bytes.0),
        ],
        Job::Timeline(it) => vec![
            time(it.step_ms(), None),
            figure("Compute busy", Ms, total_ms(&it.busy(Stream::Compute))),
            figure("Two or more streams busy", Ms, total_ms(&it.overlap())),
        ],
        Job::Layout(it) => vec![
            time(it.ms.0, it.total_spread_ms()),
            figure("Traffic", Bytes, it.traffic_bytes.0),
            figure("Peak memory", Bytes, it.peak_bytes.0),
        ],
        Job::Quality(it) => {
            let outcome = |place: usize| it.outcome().map(|outcome| outcome[place]);
            vec![
                figure("Distance", Plain, it.distance()),
                figure("Error against f64", Plain, outcome(2)),
                figure("Smallest singular value", Plain, outcome(0)),
                figure("Largest singular value", Plain, outcome(1)),
            ]
        }
        Job::Ranking(it) => vec![
            figure("Distance", Plain, it.distance()),
            figure("GFLOP", Plain, it.gflop.0),
            figure("Worst distance", Plain, it.worst_distance.map(|distance| distance.0)),
        ],
        Job::Kernel(it) => vec![
            time(it.ms.map(|ms| ms.0), it.spread_ms),
            figure("Registers", Plain, f64::from(it.registers)),
            figure("Spills", Bytes, it.spill_bytes.0),
            figure("Shared memory", Bytes, it.shared_bytes.0),
            figure(
                SHARE_OF_FLOOR,
                Percent,
                it.floor_ms.zip(it.ms).and_then(|(floor, ms)| ratio(100.0 * floor.0, ms.0)),
            ),
        ],
        // The model is sized to the machine, so a time means little without it.
        Job::Doctor(it) => vec![
            time(it.ms.0, it.spread_ms),
            figure("Matrix width", Plain, it.shape[1].0 as f64),
            figure("GB/s", Plain, it.exchange.as_ref().map(|exchange| exchange.gb_s.0)),
        ],
        Job::TrainingStep(it) => vec![
            time(it.ms.0, it.spread_ms),
            figure("Peak memory", Bytes, it.peak_bytes.0),
            figure("Reserved memory", Bytes, it.reserved_bytes.0),
        ],
        Job::Training(it) => vec![
            figure("Final loss", Plain, it.final_loss()),
            figure("Optimizer time", Ms, it.optimizer_ms.0),
            figure("Peak memory", Bytes, it.peak_bytes.0),
        ],
    }
}

/// How a record's figures were got, where that is not plain measurement.
pub fn provenance(job: &Job) -> Option<&'static str> {
    let simulated = match job {
        Job::Kernel(it) => return Some(it.build.name()),
        Job::Layout(it) => return it.forecast.then_some("forecast"),
        Job::Memory(it) if it.fullest(Source::Measured).is_none() => return Some("forecast"),
        Job::Memory(it) => it.simulated == Some(true),
        Job::Host(it) => it.simulated == Some(true),
        Job::Timeline(it) => it.simulated,
        Job::Parity(it) => it.simulated,
        Job::Doctor(it) => it.shares_gpus(),
        _ => false,
    };
    simulated.then_some(basis(true))
}

/// What a record says in words, and whether that is good news.
pub fn verdict(job: &Job) -> Option<(String, bool)> {
    match job {
        Job::Parity(it) if it.equal => Some((format!("equal, digest {}", it.short_digest()), true)),
        Job::Parity(it) => Some((it.verdict(), false)),
        Job::Orthogonalize(it) | Job::Step(it) => match (it.error, it.same_in_batches) {
            (Some(None), _) => Some(("NOT FINITE".into(), false)),
            (_, Some(false)) => Some(("OTHER BITS in a batch".into(), false)),
            _ => None,
        },
        Job::Ranking(it) => it.distance().is_none().then(|| ("diverged".into(), false)),
        Job::Doctor(it) => (!it.is_equal()).then(|| ("bits DIFFER".into(), false)),
        Job::Quality(it) => it.diverged_at().map(|at| (format!("diverged at {at}"), false)),
        Job::Training(it) => it.diverged_at().map(|at| (format!("diverged at {at}"), false)),
        Job::Kernel(it) => it
            .verdict
            .as_ref()
            .map(|words| (words.clone(), !words.to_lowercase().contains("differ"))),
        _ => None,
    }
}
