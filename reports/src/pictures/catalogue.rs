//! Which pictures each report has, and the records that each is drawn from.

use super::{
    Picture, doctor, host, layout, memory, offload, parity, peers, pinning, quality, ranking,
    ranks, segments, timeline, training, training_step,
};
use crate::{
    Records, Report,
    drawing::canvas::Canvas,
    files,
    records::{Entry, grouped, select},
};

/// Every picture of `report` for which there are records.
pub fn of(report: Report, records: &Records) -> Vec<Picture> {
    let kinds = match report {
        Report::Memory => vec![
            per_subject("memory", select!(records, Memory), |it| vec![&it.workload], memory::draw),
            per_subject("ranks", select!(records, Memory), |it| vec![&it.workload], ranks::draw),
            single("host", select!(records, Host), host::draw),
            single("pinning", select!(records, Pinning), pinning::draw),
        ],
        Report::Timing => vec![
            single("orthogonalize", select!(records, Orthogonalize), peers::orthogonalize),
            single("step", select!(records, Step), peers::step),
            single("offload", select!(records, Offload), offload::draw),
            per_subject(
                "timeline",
                select!(records, Timeline),
                |it| vec![&it.workload, &it.layout, it.offload.name()],
                timeline::draw,
            ),
            per_subject("layout", select!(records, Layout), |it| vec![&it.workload], layout::draw),
            single("segments", select!(records, Segments), segments::draw),
            single("doctor", select!(records, Doctor), doctor::draw),
            per_subject(
                "training-step",
                select!(records, TrainingStep),
                |it| vec![&it.workload],
                training_step::draw,
            ),
        ],
        Report::Parity => vec![single("parity", select!(records, Parity), parity::draw)],
        Report::Quality => vec![
            per_subject("quality", select!(records, Quality), |it| vec![&it.input], quality::draw),
            per_subject("ranking", select!(records, Ranking), |it| vec![&it.input], ranking::draw),
        ],
        Report::Training => vec![single("training", select!(records, Training), training::draw)],
    };
    kinds.into_iter().flatten().collect()
}

/// One picture for each `subject`. `draw` is never given an empty slice.
fn per_subject<T>(
    kind: &str,
    entries: Vec<Entry<T>>,
    subject: fn(&T) -> Vec<&str>,
    draw: fn(&[Entry<T>]) -> Canvas,
) -> Vec<Picture> {
    let name = |entry: &Entry<T>| files::name(kind, &subject(entry));
    let picture = |same: Vec<_>| Picture { name: name(&same[0]), canvas: draw(&same) };
    grouped(entries, name).into_iter().map(picture).collect()
}

/// One picture of all the entries, or none if there are none.
fn single<T>(kind: &str, entries: Vec<Entry<T>>, draw: fn(&[Entry<T>]) -> Canvas) -> Vec<Picture> {
    per_subject(kind, entries, |_| Vec::new(), draw)
}
