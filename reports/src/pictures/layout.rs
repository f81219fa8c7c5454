//! Time and peak memory for each layout, the pipeline against the all-gather baseline.

use super::phrases::{range, short_name};
use crate::{
    drawing::{
        bars::{Cell, Segment},
        canvas::Canvas,
        colour::{BLUE, Colour, GREY, ORANGE, TEAL},
        legend::{Key, SPREAD},
        page::{Origin, Page},
        table::{Group, Panel, Row},
        units::{Unit, bytes, counted, ms, ratio, times},
    },
    records::{Entry, distinct, grouped},
    schema::{Layout, Mode},
};

fn colour(mode: Mode) -> Colour {
    match mode {
        Mode::Pipeline => BLUE,
        Mode::PerReplica => TEAL,
        Mode::AllGather => ORANGE,
    }
}

fn in_mode<'a>(layout: &[&'a Layout], mode: Mode) -> Option<&'a Layout> {
    layout.iter().copied().find(|it| it.mode == mode)
}

pub fn draw(entries: &[Entry<Layout>]) -> Canvas {
    let origin = Origin::of(entries);
    let mut layouts = grouped(entries.iter().map(|it| &**it), |it| it.layout.clone());
    layouts.iter_mut().for_each(|layout| layout.sort_by_key(|it| it.mode));
    let title = format!("A step of {}, by layout", short_name(&entries[0].workload));
    let mut page = Page::of_one_run(&title, &finding(&layouts), &origin);

    let modes = distinct(layouts.iter().flatten().map(|it| it.mode));
    let modes = modes.into_iter().map(|mode| (Key::Solid(colour(mode)), mode.name()));
    page.legend(modes.chain([(Key::Hatched(GREY), "traffic, worked out"), SPREAD]));
    let time = "The busiest rank's measured compute, then its traffic";
    let memory = "Weights, gradients and optimizer, on that rank";
    let panels = [
        Panel::bars("Time", time, Unit::Ms, 2.0),
        Panel::bars("Peak device memory", memory, Unit::Bytes, 1.0),
    ];
    page.table(&panels, &layouts.iter().map(|it| group(it)).collect::<Vec<_>>());
    let method = format!(
        "The busiest rank's share is timed alone on one GPU. Its traffic is added at a stated {} \
         GB/s, with no overlap. The sum is a forecast wherever there is more than one rank: no \
         such step ran on that many GPUs.",
        range(entries.iter().map(|it| it.link_gb_s.0), |it| Unit::Plain.show(it))
    );
    page.finish(&[("Method", &method)], &origin)
}

fn finding(layouts: &[Vec<&Layout>]) -> String {
    let pair = |it: &Vec<_>| Some((in_mode(it, Mode::Pipeline)?, in_mode(it, Mode::AllGather)?));
    let pairs: Vec<_> = layouts.iter().filter_map(pair).collect();
    let against = |of: fn(&Layout) -> f64| {
        let ratios = pairs.iter().filter_map(|(ours, baseline)| ratio(of(baseline), of(ours)));
        range(ratios, |it| Unit::Times.show(it))
    };
    let is_forecast = layouts.iter().flatten().any(|it| it.forecast);
    let basis = if is_forecast { "Forecast" } else { "Measured" };
    if pairs.is_empty() {
        let times = range(layouts.iter().flatten().map(|it| it.ms.0), ms);
        return format!("{basis}: a step takes {times}. No layout was run both ways.");
    }
    format!(
        "{basis}: the all-gather baseline takes {} the pipeline's time, and {} its memory.",
        against(|it| it.ms.0),
        against(|it| it.peak_bytes.0),
    )
}

fn group(layout: &[&Layout]) -> Group {
    let pipeline = in_mode(layout, Mode::Pipeline);
    let row = |it: &&Layout| {
        let colour = colour(it.mode);
        let parts = [
            Segment::new(it.compute_ms.0, colour),
            Segment::new(it.traffic_ms.0, colour).hatched(true),
        ];
        let mut remark = format!("rank {}, {} moved", it.rank, bytes(it.traffic_bytes.0));
        let mut memory = Cell::bar(bytes(it.peak_bytes.0), it.peak_bytes.0, colour);
        if let Some(pipeline) = pipeline.filter(|_| it.mode != Mode::Pipeline) {
            remark += &format!(", {} the time", times(it.ms.0, pipeline.ms.0));
            memory = memory.remark(times(it.peak_bytes.0, pipeline.peak_bytes.0));
        }
        let time = Cell::stack(ms(it.ms.0), parts).spread(Some(it.spread_ms)).remark(remark);
        Row::new(it.mode.name(), [time, memory]).strong(it.mode == Mode::Pipeline)
    };
    let basis = if layout.iter().any(|it| it.forecast) { "forecast" } else { "measured" };
    let details = vec![format!("{}, {basis}", counted(layout[0].ranks.0, "rank"))];
    Group { name: layout[0].layout.clone(), details, rows: layout.iter().map(row).collect() }
}
