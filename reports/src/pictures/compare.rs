//! Two sets of records side by side: a row for each pair, and a bar for its change.

use super::{
    Picture,
    figures::{Figure, figures, provenance, verdict},
    pairs::{Pair, pair_up, side},
    phrases::{FLOOR, SHARE_OF_FLOOR, range, short_name},
};
use crate::{
    Records,
    drawing::{
        bars::Cell,
        canvas::Canvas,
        colour::{BLUE, GREY, ORANGE},
        font::BODY,
        legend::Key,
        page::{Origin, Page},
        table::{Group, Panel, Row},
        units::{Unit, change, counted, ratio},
    },
    files,
    records::{distinct, grouped},
    schema::Job,
};

const PAIRS_A_PICTURE: usize = 40;
/// In percent. Without it, the largest of some tiny changes would fill the axis.
const LEAST_REACH: [f64; 2] = [-10.0, 10.0];

pub fn jobs() -> Vec<&'static str> {
    Job::NAMES.iter().copied().filter(|&name| name != "oracle").collect()
}

pub fn draw(before: &Records, after: &Records) -> Vec<Picture> {
    let mut pictures = Vec::new();
    for name in jobs() {
        let sides = [before, after].map(|records| side(records, name));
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

/// The figure at `place` in [`figures`], before and after.
fn figure(pair: Pair, place: usize) -> [Option<Figure>; 2] {
    pair.0.map(|entry| figures(entry?).into_iter().nth(place))
}

fn values(pair: Pair, place: usize) -> [Option<f64>; 2] {
    figure(pair, place).map(|figure| figure?.value)
}

/// What the table has columns for.
struct Columns {
    /// The figure whose change has a bar, by its place in [`figures`].
    lead: Option<usize>,
    /// The other figures, apart from those that are the same in every pair.
    others: Vec<usize>,
    /// The sides whose verdicts are shown. One stands for both if no verdict changed.
    verdicts: &'static [usize],
}

fn picture(title: &str, pairs: &[Pair]) -> Canvas {
    let names = Vec::from_iter(pairs[0].jobs().take(1).flat_map(figures).map(|it| it.name));
    let is_known = |&place: &usize| pairs.iter().any(|&it| values(it, place) != [None; 2]);
    let mut known = (0..names.len()).filter(is_known);
    let lead = known.next();
    let matched = Vec::from_iter(pairs.iter().copied().filter(|pair| pair.both().is_some()));
    let (unchanged, others): (Vec<_>, Vec<_>) = known.partition(|&place| {
        let mut all = matched.iter().map(|&it| values(it, place));
        !matched.is_empty() && all.all(|[before, after]| before == after)
    });
    let verdicts: &[usize] = match pairs.iter().flat_map(|it| it.jobs()).find_map(verdict) {
        None => &[],
        Some(_) if matched.iter().any(|&it| verdict_changed(it)) => &[0, 1],
        Some(_) => &[1],
    };
    let columns = Columns { lead, others, verdicts };

    let origins = [0, 1].map(|side| Origin::of(pairs.iter().filter_map(|pair| pair.0[side])));
    let both = Origin::of(pairs.iter().flat_map(|pair| pair.0).flatten());
    let mut page = Page::new(title, &finding(pairs, lead.map(|it| (it, names[it]))), &both);
    let after = pairs.iter().filter_map(|pair| verdict(pair.0[1]?));
    let faults = after.filter(|&(_, well)| !well).count();
    if faults > 0 {
        page.warn(&format!("BAD VERDICT in {} after the change.", counted(faults, "record")));
    }
    let unfair = "so a change in time may be due to the card or its load";
    if both.cards().len() > 1 {
        page.warn(&format!("DIFFERENT CARDS: {}.", short_name(&both.cards().join(" and "))));
    }
    if both.runs().len() > 1 {
        page.warn(&format!("DIFFERENT RUNS: these records are not from one run, {unfair}."));
    } else if both.runs() == [None] {
        page.warn(&format!("RUN UNKNOWN: these records name no run, {unfair}."));
    }
    if lead.is_some() && !matched.is_empty() {
        let keys = [(BLUE, "lower, so better"), (ORANGE, "higher"), (GREY, "within the spread")];
        page.legend(keys.map(|(colour, name)| (Key::Solid(colour), name)));
    }
    let subjects = grouped(pairs.iter().copied(), |pair| pair.identity().into_iter().next());
    let groups = Vec::from_iter(subjects.iter().map(|same| group(same, &columns)));
    page.table(&panels(&columns, &names), &groups);

    let hashes = origins.each_ref().map(|origin| match origin.kernels()[..] {
        [] => "not recorded".into(),
        ref hashes => short_name(&hashes.join(", ")),
    });
    let kernels = format!("Source hash before: {}. After: {}.", hashes[0], hashes[1]);
    let method = "Records are matched by job and by what they name. Figures are measured unless \
                  marked forecast or simulated (ranks sharing a GPU). Where the spreads (10th to \
                  90th percentile) of two times overlap, the change may be noise.";
    let has_floor = columns.others.iter().any(|&place| names[place] == SHARE_OF_FLOOR);
    let unchanged = Vec::from_iter(unchanged.iter().map(|&place| names[place])).join(". ");
    let notes = [
        ("Method", method),
        ("Floor", if has_floor { FLOOR } else { "" }),
        ("Unchanged", &unchanged),
        ("Kernels", &kernels),
    ];
    page.finish_with(&notes, &[origins[0].notes("Before"), origins[1].notes("After")].concat())
}

fn finding(pairs: &[Pair], lead: Option<(usize, &str)>) -> String {
    let matched = pairs.iter().filter(|pair| pair.both().is_some()).count();
    let alone = |side: usize| pairs.iter().filter(|pair| pair.0[1 - side].is_none()).count();
    let counts =
        format!("Matched: {matched}. Only before: {}. Only after: {}.", alone(0), alone(1));
    let headline = match lead {
        _ if matched == 0 => String::new(),
        Some((place, name)) => {
            let values = pairs.iter().map(|&pair| values(pair, place));
            let ratios = values.filter_map(|[before, after]| ratio(after?, before?));
            format!("{name}: {}. ", range(ratios, |it| change(1.0, it)))
        }
        None => format!("Changed: {}. ", pairs.iter().filter(|&&it| verdict_changed(it)).count()),
    };
    headline + &counts
}

fn bits_changed(pair: Pair) -> bool {
    matches!(pair.both(), Some([Job::Parity(a), Job::Parity(b)]) if a.digest != b.digest)
}

fn verdict_changed(pair: Pair) -> bool {
    bits_changed(pair)
        || pair.both().is_some_and(|[before, after]| verdict(before) != verdict(after))
}

fn panels(columns: &Columns, names: &[&str]) -> Vec<Panel> {
    let mut panels = Vec::new();
    if let Some(lead) = columns.lead {
        panels.extend(["before", "after"].map(|side| Panel::text(names[lead], side)));
        panels.push(Panel::bars("Change", "", Unit::Percent, 1.0).including(LEAST_REACH));
    }
    panels.extend(columns.others.iter().map(|&place| Panel::text(names[place], "")));
    let sides = if columns.verdicts.len() > 1 { ["before", "after"] } else { [""; 2] };
    panels.extend(columns.verdicts.iter().map(|&side| Panel::text("Verdict", sides[side])));
    panels
}

/// "a → b", or one of them if the other is the same or missing.
fn transition(sides: [Option<String>; 2]) -> String {
    distinct(sides.into_iter().flatten()).join(" → ")
}

/// What tells a pair from the others of its subject, and how its figures were got.
fn labels(pair: Pair) -> Vec<String> {
    let basis = pair.0.map(|entry| {
        let entry = entry?;
        let parts = [provenance(entry), entry.record.inexact.then_some("INEXACT")];
        Some(Vec::from_iter(parts.into_iter().flatten()).join(" "))
    });
    let is_plain = basis.iter().flatten().all(String::is_empty);
    let basis = basis.map(|it| it.map(|it| if it.is_empty() { "measured".into() } else { it }));
    let only = ["only after", "only before"].into_iter().zip(pair.0).find(|it| it.1.is_none());
    let notes =
        (!is_plain).then(|| transition(basis)).into_iter().chain(only.map(|it| it.0.into()));
    pair.identity().into_iter().skip(1).chain(notes).collect()
}

/// What all its pairs have in common is said once, under the subject's name.
fn group(pairs: &[Pair], columns: &Columns) -> Group {
    let labels = Vec::from_iter(pairs.iter().map(|&pair| labels(pair)));
    let is_common = |part: &&String| pairs.len() > 1 && labels.iter().all(|it| it.contains(part));
    let row = |(&pair, parts): (&Pair, &Vec<String>)| {
        let own = parts.iter().filter(|part| !is_common(part)).map(|it| BODY.shorten(it, 260.0));
        Row::new(Vec::from_iter(own).join(", "), cells(pair, columns))
    };
    Group {
        name: pairs[0].identity().into_iter().next().unwrap_or_default(),
        details: vec![Vec::from_iter(labels[0].iter().filter(is_common).cloned()).join(", ")],
        rows: pairs.iter().zip(&labels).map(row).collect(),
    }
}

fn cells(pair: Pair, columns: &Columns) -> Vec<Cell> {
    let shown =
        |place| figure(pair, place).map(|it| it.and_then(|it| Some(it.unit.show(it.value?))));
    let mut cells = Vec::new();
    if let Some(lead) = columns.lead {
        cells.extend(shown(lead).map(|it| Cell::text(it.unwrap_or_default())));
        cells.push(change_cell(figure(pair, lead)).unwrap_or_default());
    }
    cells.extend(columns.others.iter().map(|&place| match shown(place) {
        [Some(before), None] if pair.both().is_some() => Cell::text(before + " → none"),
        sides => Cell::text(transition(sides)),
    }));
    cells.extend(columns.verdicts.iter().map(|&side| {
        let entry = pair.0[side].or(pair.0[0].filter(|_| columns.verdicts.len() == 1));
        let Some((words, well)) = entry.and_then(|it| verdict(it)) else { return Cell::default() };
        let changed = side == 1 && well && bits_changed(pair);
        Cell::default().verdict(words + if changed { " (changed)" } else { "" }, well && !changed)
    }));
    cells
}

fn change_cell([before, after]: [Option<Figure>; 2]) -> Option<Cell> {
    let (before, after) = (before?, after?);
    let (base, value) = (before.value?, after.value?);
    let spreads = before.spread.zip(after.spread);
    let is_noise = spreads.is_some_and(|(a, b)| a.0[0] <= b.0[1] && b.0[0] <= a.0[1]);
    let colour = match value < base {
        _ if is_noise => GREY,
        true => BLUE,
        false => ORANGE,
    };
    let percent = ratio(100.0 * (value - base), base.abs()).unwrap_or(0.0);
    let cell = Cell::bar(change(base, value), percent, colour);
    Some(if is_noise && value != base { cell.remark("within spread") } else { cell })
}
