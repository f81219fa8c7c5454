//! Loss curves of each optimizer and seed, with what the optimizer cost beside them.

use super::phrases::range;
use crate::{
    drawing::{
        axis::Axis,
        bars::Cell,
        canvas::{Align, Area, Canvas, Point, largest, min_max},
        colour::{BLUE, Colour, GREY, INDIGO, ORANGE, ROSE, TEAL, WINE},
        font::BODY,
        legend::Key,
        page::{CONTENT_X, Origin, Page},
        plot::{Plot, X_AXIS_HEIGHT},
        table::{Group, Panel, Row, Scale},
        units::{Unit, bytes, change, counted, ms, ratio, significant, times},
    },
    records::{Entry, distinct, grouped},
    schema::{Training, mean},
};

const COLOURS: [Colour; 7] = [BLUE, ORANGE, WINE, TEAL, GREY, ROSE, INDIGO];
const MAX_POINTS: usize = 200;
const PLOT: [f64; 2] = [CONTENT_X[0], 730.0];
const TABLE: [f64; 2] = [770.0, CONTENT_X[1]];

/// One optimizer's runs of one model. There is at least one.
struct Seeds<'a> {
    runs: Vec<&'a Training>,
    colour: Colour,
}

impl Seeds<'_> {
    /// `None` if any seed diverged, so that the others cannot hide it.
    fn final_losses(&self) -> Option<Vec<f64>> {
        self.runs.iter().map(|run| run.final_loss()).collect()
    }

    fn final_loss(&self) -> Option<f64> {
        self.final_losses().map(|losses| mean(&losses))
    }

    fn optimizer_ms(&self) -> f64 {
        mean(&Vec::from_iter(self.runs.iter().map(|run| run.optimizer_ms.0)))
    }

    fn peak_bytes(&self) -> f64 {
        largest(self.runs.iter().map(|run| run.peak_bytes.0))
    }

    /// What must be the same for two optimizers' losses to compare.
    fn conditions(&self) -> Vec<(u64, usize)> {
        let mut conditions = Vec::from_iter(self.runs.iter().map(|run| (run.seed, run.steps.0)));
        conditions.sort_unstable();
        conditions
    }
}

pub fn draw(entries: &[Entry<Training>]) -> Canvas {
    let origin = Origin::of(entries);
    let mut runs: Vec<&Training> = entries.iter().map(|it| &**it).collect();
    runs.sort_by_key(|run| !run.is_ours());
    let optimizers = distinct(runs.iter().map(|run| &run.optimizer));
    let colour = |name: &String| {
        COLOURS[optimizers.iter().position(|&it| it == name).unwrap_or(0) % COLOURS.len()]
    };
    let by_optimizer = |model: Vec<_>| {
        let seeds = grouped(model, |run: &&Training| run.optimizer.clone()).into_iter();
        Vec::from_iter(seeds.map(|runs| Seeds { colour: colour(&runs[0].optimizer), runs }))
    };
    let models = grouped(runs, |run| run.model.clone());
    let models: Vec<_> = models.into_iter().map(by_optimizer).collect();

    let mut page = Page::of_one_run("Training loss, by optimizer", &finding(&models), &origin);
    let diverged = entries.iter().filter(|it| it.diverged_at().is_some()).count();
    if diverged > 0 {
        page.warn(&format!("DIVERGED: {diverged} of {}.", counted(entries.len(), "curve")));
    }
    if models.iter().any(|model| distinct(model.iter().map(Seeds::conditions)).len() > 1) {
        page.warn("UNEQUAL: a model's optimizers did not all run the same seeds and steps.");
    }
    page.legend(optimizers.iter().map(|&name| (Key::Line(colour(name)), name)));
    for model in &models {
        panel(&mut page, model);
    }
    let method = format!(
        "All figures are measured. Each line is one seed. Beyond {MAX_POINTS} steps, a point is \
         the mean of neighbouring steps. A line stops where its loss was not finite, and runs \
         along the top where it passed twice the first loss. The final loss is the mean over the \
         last tenth of the steps. Loss and time are means over the seeds; memory is the most that \
         any took."
    );
    page.finish(&[("Method", &method)], &origin)
}

fn finding(models: &[Vec<Seeds>]) -> String {
    let mut pairs = Vec::new();
    for model in models {
        let (ours, peers): (Vec<_>, Vec<_>) = model.iter().partition(|it| it.runs[0].is_ours());
        pairs.extend(ours.iter().flat_map(|&ours| peers.iter().map(move |&peer| (ours, peer))));
    }
    if pairs.is_empty() {
        return best_of_one(models)
            .unwrap_or("No model was trained by both orthostep and a peer.".into());
    }
    let ratios = |of: fn(&Seeds) -> Option<f64>| {
        pairs.iter().filter_map(move |&(ours, peer)| ratio(of(ours)?, of(peer)?))
    };
    format!(
        "orthostep against its peers: final loss {}, optimizer time {}, peak memory {}.",
        range(ratios(|it| it.final_loss()), |it| change(1.0, it)),
        range(ratios(|it| Some(it.optimizer_ms())), |it| Unit::Times.show(it)),
        range(ratios(|it| Some(it.peak_bytes())), |it| Unit::Times.show(it)),
    )
}

/// For one model, trained in several ways.
fn best_of_one(models: &[Vec<Seeds>]) -> Option<String> {
    let [model @ [first, _, ..]] = Vec::from_iter(models.iter().map(Vec::as_slice))[..] else {
        return None;
    };
    let losses = model.iter().filter_map(|seeds| Some((seeds.final_loss()?, seeds.runs[0])));
    let (_, best) = losses.min_by(|a, b| a.0.total_cmp(&b.0))?;
    let times = model[1..].iter().filter_map(|it| ratio(it.optimizer_ms(), first.optimizer_ms()));
    let times = range(times, |it| Unit::Times.show(it));
    let [best, first] = [best, first.runs[0]].map(|run| &run.optimizer);
    Some(format!("{best} ends lowest. A step of the others takes {times} that of {first}."))
}

/// How far the optimizers' final losses are apart, beside how far one optimizer's seeds are.
fn agreement(model: &[Seeds]) -> Option<String> {
    let width = |values: &[f64]| min_max(values.iter().copied()).map_or(0.0, |it| it.1 - it.0);
    let losses: Vec<_> = model.iter().map(Seeds::final_losses).collect::<Option<_>>()?;
    let gap = width(&Vec::from_iter(losses.iter().map(|all| mean(all))));
    let spread = largest(losses.iter().map(|all| width(all)));
    let verdict = if gap <= spread { "within" } else { "BEYOND" };
    let [gap, spread] = [gap, spread].map(|it| significant(it, 2));
    (model.len() > 1 && losses.iter().any(|all| all.len() > 1)).then(|| {
        format!("Final losses are {gap} apart, {verdict} the spread between seeds, {spread}")
    })
}

fn panel(page: &mut Page, model: &[Seeds]) {
    let runs = || model.iter().flat_map(|seeds| &seeds.runs);
    let steps = runs().map(|run| run.steps.0).max().unwrap_or(1);
    let seeds = distinct(runs().map(|run| run.seed)).len();
    let size = format!("{}, {}", counted(seeds, "seed"), counted(steps, "step"));
    let remark: Vec<_> = [size].into_iter().chain(agreement(model)).collect();
    page.section(&model[0].runs[0].model, &remark.join(". "));

    let top = page.y;
    page.table_within(TABLE, &[Panel::new("", "", Scale::EachGroup, 1.0)], &costs(model));
    let close_up = Area::new(TABLE, [page.y + 32.0, page.y + 182.0]);
    let whole = Area::new(PLOT, [top + 28.0, close_up.bottom]);
    curves(&mut page.canvas, whole, "Loss", model, [1, steps]);
    let last_quarter = [steps + 1 - steps.div_ceil(4), steps];
    curves(&mut page.canvas, close_up, "Loss in the last quarter", model, last_quarter);
    page.y = close_up.bottom + X_AXIS_HEIGHT + 12.0;
}

fn curves(canvas: &mut Canvas, area: Area, title: &str, model: &[Seeds], [from, to]: [usize; 2]) {
    let runs = || model.iter().flat_map(|seeds| &seeds.runs);
    let shown = |run: &Training| points(run).into_iter().filter(|&(step, _)| step >= from as f64);
    // One run that blows up must not flatten the rest.
    let start = largest(runs().filter_map(|run| run.losses().first().map(|loss| loss.abs())));
    let ceiling = if start > 0.0 { 2.0 * start } else { f64::MAX };
    let losses = runs().flat_map(|run| shown(run)).map(|(_, loss)| loss);
    let axes = (Axis::whole(from, to), Axis::spanning(losses.filter(|&loss| loss <= ceiling)));
    canvas.text(area.x_range(), area.top - 18.0, Align::Left, BODY, title);
    let plot = Plot::new(canvas, area, axes, "step");
    // The first goes on top and is thinner, so that curves which agree can both be seen.
    for (place, seeds) in model.iter().enumerate().rev() {
        let thickness = if place == 0 { 1.5 } else { 3.0 };
        for run in &seeds.runs {
            plot.curve(canvas, &Vec::from_iter(shown(run)), thickness, seeds.colour);
        }
    }
}

fn points(run: &Training) -> Vec<Point> {
    let sharing = run.steps.0.div_ceil(MAX_POINTS);
    let point = |(place, losses): (usize, &[f64])| {
        ((place * sharing) as f64 + (losses.len() + 1) as f64 / 2.0, mean(losses))
    };
    run.losses().chunks(sharing).enumerate().map(point).collect()
}

fn costs(model: &[Seeds]) -> [Group; 3] {
    let group = |name: &str, detail: &str, cell: &dyn Fn(&Seeds) -> Cell| {
        let row = |seeds: &Seeds| {
            Row::new(&seeds.runs[0].optimizer, [cell(seeds)]).strong(seeds.runs[0].is_ours())
        };
        Group {
            name: name.into(),
            details: vec![detail.into()],
            rows: model.iter().map(row).collect(),
        }
    };
    let number = |loss| significant(loss, 4);
    let loss = |seeds: &Seeds| match seeds.final_losses() {
        Some(all) => {
            Cell::bar(number(mean(&all)), mean(&all), seeds.colour).remark(range(all, number))
        }
        None => Cell::default().verdict("diverged", false),
    };
    let cost = |seeds: &Seeds, of: fn(&Seeds) -> f64, show: fn(f64) -> String| {
        let cell = Cell::bar(show(of(seeds)), of(seeds), seeds.colour);
        if model.len() > 1 { cell.remark(times(of(seeds), of(&model[0]))) } else { cell }
    };
    [
        group("Final loss", "and its range", &loss),
        group("Optimizer time", "of one step", &|seeds| cost(seeds, |it| it.optimizer_ms(), ms)),
        group("Peak memory", "on the device", &|seeds| cost(seeds, |it| it.peak_bytes(), bytes)),
    ]
}
