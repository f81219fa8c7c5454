//! Two sets of records side by side.

use super::{
    Picture,
    figures::{Figure, figures, provenance, verdict},
    phrases::{range, short_name},
};
use crate::{
    Records,
    drawing::{
        bars::Cell,
        canvas::Canvas,
        colour::{BLUE, Colour, GREY, TEXT},
        font::SMALL,
        legend::{Key, SPREAD},
        page::{Origin, Page},
        table::{Group, Panel, Row, Scale},
        units::{change, ratio},
    },
    files,
    records::{Entry, grouped},
    schema::Job,
};

const SIDES: [(&str, Colour); 2] = [("before", GREY), ("after", BLUE)];
const PAIRS_A_PICTURE: usize = 40;

/// One thing measured, before and after. At least one side is there.
#[derive(Clone, Copy)]
struct Pair<'a>([Option<&'a Entry<'a, Job>>; 2]);

impl<'a> Pair<'a> {
    fn jobs(self) -> impl Iterator<Item = &'a Job> {
        self.0.into_iter().flatten().map(|entry| &entry.record.job)
    }

    fn both(self) -> Option<[&'a Job; 2]> {
        Some([&self.0[0]?.record.job, &self.0[1]?.record.job])
    }

    /// Without a kernel's build, which its rows give.
    fn identity(self) -> Vec<String> {
        let words = |job: &Job| {
            let mut identity = job.identity();
            identity.truncate(identity.len() - usize::from(matches!(job, Job::Kernel(_))));
            identity
        };
        self.jobs().next().map(words).unwrap_or_default()
    }
}

pub fn jobs() -> Vec<&'static str> {
    Job::NAMES.iter().copied().filter(|&name| name != "oracle").collect()
}

pub fn draw(before: &Records, after: &Records) -> Vec<Picture> {
    let mut pictures = Vec::new();
    for name in jobs() {
        let sides = [before, after].map(|it| it.select(|job| (job.name() == name).then_some(job)));
        let pairs = pair_up(&sides);
        let count = pairs.len().div_ceil(PAIRS_A_PICTURE);
        for (pairs, number) in pairs.chunks(PAIRS_A_PICTURE).zip(1..) {
            let part =
                if count > 1 { format!(" (part {number} of {count})") } else { String::new() };
            let canvas = picture(&format!("Before and after: {name}{part}"), pairs);
            let number = number.to_string();
            let parts: &[&str] = if number == "1" { &[name] } else { &[name, &number] };
            pictures.push(Picture { name: files::name("compare", parts), canvas });
        }
    }
    pictures
}

/// Matches by identity. Then a kernel left alone on each side is matched across builds, which is
/// how the shipped one meets the edited one.
fn pair_up<'a>([before, after]: &'a [Vec<Entry<'a, Job>>; 2]) -> Vec<Pair<'a>> {
    let alone = before.iter().map(|it| Pair([Some(it), None]));
    let alone = alone.chain(after.iter().map(|it| Pair([None, Some(it)])));
    let join = |same: Vec<Pair<'a>>| match same[..] {
        [Pair([Some(before), None]), Pair([None, Some(after)])] => {
            vec![Pair([Some(before), Some(after)])]
        }
        _ => same,
    };
    let exact = grouped(alone, |pair| pair.jobs().next().map(Job::identity));
    let loose = grouped(exact.into_iter().flat_map(join), |pair| pair.identity());
    loose.into_iter().flat_map(join).collect()
}

fn picture(title: &str, pairs: &[Pair]) -> Canvas {
    let origins = [0, 1].map(|side| Origin::of(pairs.iter().filter_map(|pair| pair.0[side])));
    let both = Origin::of(pairs.iter().flat_map(|pair| pair.0).flatten());
    let mut page = Page::new(title, &finding(pairs), &both);
    let unfair = "so a change in time may be due to the card or its load";
    if both.cards().len() > 1 {
        page.warn(&format!("DIFFERENT CARDS: {}.", short_name(&both.cards().join(" and "))));
    }
    if both.runs().len() > 1 {
        page.warn(&format!("DIFFERENT RUNS: these records are not from one run, {unfair}."));
    } else if both.runs() == [None] {
        page.warn(&format!("RUN UNKNOWN: these records name no run, {unfair}."));
    }

    let all: Vec<_> = pairs.iter().flat_map(|pair| pair.jobs()).map(figures).collect();
    let shown: Vec<_> = (0..all[0].len())
        .filter(|&place| all.iter().any(|figures| figures[place].value.is_some()))
        .collect();
    let panel = |(&place, weight): (&usize, f64)| {
        Panel::new(all[0][place].name, "", Scale::EachGroup, weight)
    };
    let mut panels: Vec<_> = shown.iter().zip([2.0, 1.0, 1.0, 1.0]).map(panel).collect();
    if pairs.iter().flat_map(|pair| pair.jobs()).any(|job| verdict(job).is_some()) {
        panels.push(Panel::new("Verdict", "", Scale::EachGroup, 0.0));
    }
    if !shown.is_empty() {
        let has_spread = all.iter().flatten().any(|figure| figure.spread.is_some());
        let keys = SIDES.map(|(side, colour)| (Key::Solid(colour), side));
        page.legend(keys.into_iter().chain(has_spread.then_some(SPREAD)));
    }
    page.table(&panels, &pairs.iter().map(|&pair| group(pair, &shown)).collect::<Vec<_>>());

    let hashes = origins.each_ref().map(|origin| match origin.kernels()[..] {
        [] => "not recorded".into(),
        ref hashes => short_name(&hashes.join(", ")),
    });
    let kernels = format!("Source hash before: {}. After: {}.", hashes[0], hashes[1]);
    let method = "Records are matched by job and by what they name, and each pair has its own \
                  scale. Figures are measured unless marked forecast or simulated (ranks sharing a \
                  GPU). Where two spreads overlap, the change may be noise.";
    let origins = [origins[0].notes("Before"), origins[1].notes("After")].concat();
    page.finish_with(&[("Method", method), ("Kernels", &kernels)], &origins)
}

fn finding(pairs: &[Pair]) -> String {
    let matched: Vec<_> = pairs.iter().filter_map(|pair| pair.both()).collect();
    let alone = |side: usize| pairs.iter().filter(|pair| pair.0[1 - side].is_none()).count();
    let counts =
        format!("Matched: {}. Only before: {}. Only after: {}.", matched.len(), alone(0), alone(1));
    let lead = |job| figures(job).into_iter().next();
    let ratios: Vec<_> = (matched.iter())
        .filter_map(|&[before, after]| ratio(lead(after)?.value?, lead(before)?.value?))
        .collect();
    let headline = match matched.first().and_then(|pair| lead(pair[0])) {
        Some(Figure { name, .. }) if !ratios.is_empty() => {
            format!("{name}: {}. ", range(ratios, |it| change(1.0, it)))
        }
        Some(_) => String::new(),
        None if matched.is_empty() => String::new(),
        None => format!("Changed: {}. ", matched.iter().filter(|&&it| bits_changed(it)).count()),
    };
    headline + &counts
}

fn bits_changed(pair: [&Job; 2]) -> bool {
    matches!(pair, [Job::Parity(a), Job::Parity(b)] if a.digest != b.digest || a.equal != b.equal)
}

fn group(pair: Pair, shown: &[usize]) -> Group {
    let earlier = pair.0[0].map(|entry| figures(entry));
    let row = |side: usize| {
        let (name, colour) = SIDES[side];
        let Some(entry) = pair.0[side] else { return Row::new(format!("{name}: no record"), []) };
        let own = figures(entry);
        let base = |place: usize| earlier.as_ref().filter(|_| side == 1).map(|it| &it[place]);
        let mut cells: Vec<_> = shown.iter().map(|&it| cell(&own[it], base(it), colour)).collect();
        cells.extend(verdict(entry).map(|(words, well)| {
            let changed = side == 1 && pair.both().is_some_and(bits_changed);
            let note = if changed { " (changed)" } else { "" };
            Cell::default().verdict(words + note, well && !changed)
        }));
        let inexact = entry.record.inexact.then_some("INEXACT");
        let label: Vec<_> =
            [Some(name), provenance(entry), inexact].into_iter().flatten().collect();
        Row::new(label.join(", "), cells)
    };
    let mut identity = pair.identity().into_iter();
    let name = identity.next().unwrap_or_default();
    Group { name, details: vec![Vec::from_iter(identity).join(", ")], rows: vec![row(0), row(1)] }
}

fn cell(figure: &Figure, before: Option<&Figure>, colour: Colour) -> Cell {
    let Some(value) = figure.value else { return Cell::default() };
    let cell = Cell::bar(figure.unit.show(value), value, colour).spread(figure.spread);
    let Some((before, base)) = before.and_then(|it| Some((it, it.value?))) else { return cell };
    let spreads = before.spread.zip(figure.spread);
    match change(base, value) {
        same if base == value => cell.remark(same),
        change if spreads.is_some_and(|(a, b)| a.0[0] <= b.0[1] && b.0[0] <= a.0[1]) => {
            cell.remark(change + ", within spread")
        }
        change => Cell { remark: Some((change, SMALL.strong().coloured(TEXT))), ..cell },
    }
}
