//! One file for each kind of picture.

pub mod compare;
mod figures;
mod host;
mod layout;
mod memory;
mod offload;
mod parity;
mod peers;
mod pinning;
mod quality;
mod ranks;
mod segments;
mod timeline;
mod training;

use crate::{
    Records, Report,
    drawing::{
        canvas::{Canvas, ends},
        font::BODY,
    },
    files,
    records::{Entry, grouped, select},
};

pub struct Picture {
    pub name: String,
    pub canvas: Canvas,
}

const SIMULATED: &str = "simulated (ranks sharing a GPU)";

pub fn of(report: Report, records: &Records) -> Vec<Picture> {
    let kinds = match report {
        Report::Memory => vec![
            each("memory", select!(records, Memory), |it| vec![&it.workload], memory::draw),
            each("ranks", select!(records, Memory), |it| vec![&it.workload], ranks::draw),
            one("host", select!(records, Host), host::draw),
            one("pinning", select!(records, Pinning), pinning::draw),
        ],
        Report::Timing => vec![
            one("orthogonalize", select!(records, Orthogonalize), peers::orthogonalize),
            one("step", select!(records, Step), peers::step),
            one("offload", select!(records, Offload), offload::draw),
            each(
                "timeline",
                select!(records, Timeline),
                |it| vec![&it.workload, &it.layout, it.offload.name()],
                timeline::draw,
            ),
            each("layout", select!(records, Layout), |it| vec![&it.workload], layout::draw),
            one("segments", select!(records, Segments), segments::draw),
        ],
        Report::Parity => vec![one("parity", select!(records, Parity), parity::draw)],
        Report::Quality => {
            vec![each("quality", select!(records, Quality), |it| vec![&it.input], quality::draw)]
        }
        Report::Training => vec![one("training", select!(records, Training), training::draw)],
    };
    kinds.into_iter().flatten().collect()
}

/// One picture for each `subject`. `draw` is never given an empty slice.
fn each<T>(
    kind: &str,
    entries: Vec<Entry<T>>,
    subject: fn(&T) -> Vec<&str>,
    draw: fn(&[Entry<T>]) -> Canvas,
) -> Vec<Picture> {
    let name = |entry: &Entry<T>| files::name(kind, &subject(entry));
    let picture = |same: Vec<_>| Picture { name: name(&same[0]), canvas: draw(&same) };
    grouped(entries, name).into_iter().map(picture).collect()
}

fn one<T>(kind: &str, entries: Vec<Entry<T>>, draw: fn(&[Entry<T>]) -> Canvas) -> Vec<Picture> {
    each(kind, entries, |_| Vec::new(), draw)
}

/// A name, short enough to leave room for the sentence around it.
fn brief(name: &str) -> String {
    BODY.shorten(name, 320.0)
}

/// How figures that did come from a run were got.
fn basis(simulated: bool) -> &'static str {
    if simulated { "simulated" } else { "measured" }
}

/// "a", or "a to b", for the least and greatest of `values`.
fn range(values: impl IntoIterator<Item = f64>, show: impl Fn(f64) -> String) -> String {
    match ends(values).map(|(least, most)| (show(least), show(most))) {
        None => "n/a".into(),
        Some((least, most)) if least == most => least,
        Some((least, most)) => format!("{least} to {most}"),
    }
}
