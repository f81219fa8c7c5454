//! Loss curves of each optimizer, and what the optimizer cost.

use super::phrases::range;
use crate::{
    drawing::{
        axis::Axis,
        bars::Cell,
        canvas::{Area, Canvas, Point, columns, largest, min_max},
        chart::{Chart, LEGEND_PITCH, Pen, X_LABELS_HEIGHT, Y_LABELS_WIDTH},
        colour::{CURVES, Colour},
        page::{CONTENT_X, Origin, Page},
        table::{Group, Panel, Row},
        units::{Unit, bytes, change, counted, ms, ratio, significant, times},
    },
    records::{Entry, distinct, grouped},
    schema::{Training, mean},
};

const MAX_POINTS: usize = 50;
const CHART_HEIGHT: f64 = 170.0;
const LEGEND_X: [f64; 2] = [CONTENT_X[1] - 230.0, CONTENT_X[1]];

/// One optimizer's runs of one model. There is at least one.
struct Seeds<'a> {
    runs: Vec<&'a Training>,
    colour: Colour,
    pen: Pen,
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

    /// The mean loss over the seeds from the step `from` on, until any seed's is not finite.
    fn curve(&self, from: usize) -> Vec<Point> {
        let runs = Vec::from_iter(self.runs.iter().map(|run| (run.steps.0, run.losses())));
        let steps = runs.iter().map(|run| run.0).max().unwrap_or(0);
        let at = |step: usize| {
            let losses =
                runs.iter().filter(|run| step <= run.0).map(|run| run.1.get(step - 1).copied());
            losses.collect::<Option<Vec<_>>>().map(|losses| mean(&losses))
        };
        let losses = Vec::from_iter((1..=steps).map_while(at).skip(from - 1));
        let sharing = steps.saturating_sub(from - 1).div_ceil(MAX_POINTS).max(1);
        let point = |(place, losses): (usize, &[f64])| {
            ((from + place * sharing) as f64 + (losses.len() - 1) as f64 / 2.0, mean(losses))
        };
        losses.chunks(sharing).enumerate().map(point).collect()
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
    let seeds = |runs: Vec<_>| {
        let first: &Training = runs[0];
        let place = optimizers.iter().position(|&it| *it == first.optimizer).unwrap_or(0);
        // The first is dashed and goes on top, so that a curve which agrees with it shows between
        // the dashes in its own colour. Dashes also tell apart two that must share a colour.
        let is_dashed = (place == 0 && optimizers.len() > 1) || place > CURVES.len();
        let pen = if is_dashed { Pen::Dashes } else { Pen::Line };
        Seeds { runs, colour: CURVES[place % CURVES.len()], pen }
    };
    let by_optimizer = |model: Vec<_>| {
        let optimizers = grouped(model, |run: &&Training| run.optimizer.clone());
        Vec::from_iter(optimizers.into_iter().map(seeds))
    };
    let models = grouped(runs, |run| run.model.clone());
    let models: Vec<_> = models.into_iter().map(by_optimizer).collect();

    let mut page = Page::of_one_run("Training loss, by optimizer", &finding(&models), &origin);
    let diverged = entries.iter().filter(|it| it.diverged_at().is_some()).count();
    if diverged > 0 {
        page.warn(&format!("DIVERGED: {diverged} of {}.", counted(entries.len(), "run")));
    }
    if models.iter().any(|model| distinct(model.iter().map(Seeds::conditions)).len() > 1) {
        page.warn("UNEQUAL: a model's optimizers did not all run the same seeds and steps.");
    }
    let panels = [
        Panel::text("Final loss", "and its range over the seeds"),
        Panel::bars("Time of an optimizer step", "", Unit::Ms, 1.5),
        Panel::bars("Peak device memory", "", Unit::Bytes, 1.0),
    ];
    page.table(&panels, &Vec::from_iter(models.iter().map(|model| costs(model))));
    page.y += 8.0;
    for model in &models {
        charts(&mut page, model);
    }
    let method = format!(
        "All figures are measured. Losses and times are means over the seeds; memory is the most \
         that any took. A curve has up to {MAX_POINTS} points, each the mean of neighbouring \
         steps. It stops where a loss was not finite, and runs along the top where it passed twice \
         the first loss. The final loss is the mean over the last tenth of the steps."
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
    let speed = |seeds: &Seeds| ratio(1.0, seeds.optimizer_ms());
    format!(
        "orthostep against its peers: final loss {}, optimizer step at {} their speed, peak memory \
         {}.",
        range(ratios(|it| it.final_loss()), |it| change(1.0, it)),
        range(ratios(speed), |it| Unit::Times.show(it)),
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

fn charts(page: &mut Page, model: &[Seeds]) {
    let runs = || model.iter().flat_map(|seeds| &seeds.runs);
    let steps = runs().map(|run| run.steps.0).max().unwrap_or(1);
    page.section(&model[0].runs[0].model, &agreement(model).unwrap_or_default());
    // One run that blows up must not flatten the rest.
    let start = largest(runs().filter_map(|run| run.losses().first().map(|loss| loss.abs())));
    let ceiling = if start > 0.0 { 2.0 * start } else { f64::MAX };

    let height = CHART_HEIGHT.max(LEGEND_PITCH * model.len() as f64);
    let y_range = [page.y + 24.0, page.y + 24.0 + height];
    let views = [("Loss", 1), ("Loss in the last quarter", steps + 1 - steps.div_ceil(4))];
    let places = columns([CONTENT_X[0], LEGEND_X[0] - 30.0], 2, 36.0);
    for (view, ((title, from), [left, right])) in views.into_iter().zip(places).enumerate() {
        let curves = Vec::from_iter(model.iter().map(|seeds| seeds.curve(from)));
        let losses = curves.iter().flatten().map(|point| point.1).filter(|&loss| loss <= ceiling);
        let axes = [Axis::whole(from, steps), Axis::spanning(losses)];
        let mut chart =
            Chart::new(Area::new([left + Y_LABELS_WIDTH, right], y_range), axes, title, "step");
        // The legend is in the table's order, and the curves in reverse.
        for seeds in model {
            chart.series(Some(&seeds.runs[0].optimizer), seeds.pen, seeds.colour, Vec::new());
        }
        for (seeds, curve) in model.iter().zip(curves).rev() {
            chart.series(None, seeds.pen, seeds.colour, curve);
        }
        if view == 1 {
            chart.legend(Area::new(LEGEND_X, y_range));
        }
        chart.draw_on(&mut page.canvas);
    }
    page.y = y_range[1] + X_LABELS_HEIGHT + 8.0;
}

fn costs(model: &[Seeds]) -> Group {
    let number = |loss| significant(loss, 4);
    let row = |seeds: &Seeds| {
        let loss = match seeds.final_losses() {
            Some(all) => Cell::text(number(mean(&all))).remark(range(all, number)),
            None => Cell::default().verdict("diverged", false),
        };
        let cost = |of: fn(&Seeds) -> f64, show: fn(f64) -> String| {
            let cell = Cell::bar(show(of(seeds)), of(seeds), seeds.colour);
            if model.len() > 1 { cell.remark(times(of(seeds), of(&model[0]))) } else { cell }
        };
        let cells = [loss, cost(|it| it.optimizer_ms(), ms), cost(|it| it.peak_bytes(), bytes)];
        Row::new(&seeds.runs[0].optimizer, cells).strong(seeds.runs[0].is_ours())
    };
    let runs = || model.iter().flat_map(|seeds| &seeds.runs);
    let steps = runs().map(|run| run.steps.0).max().unwrap_or(1);
    let seeds = distinct(runs().map(|run| run.seed)).len();
    let details = vec![format!("{}, {}", counted(seeds, "seed"), counted(steps, "step"))];
    Group { name: model[0].runs[0].model.clone(), details, rows: model.iter().map(row).collect() }
}
