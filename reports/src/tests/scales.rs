//! Lengths and colours mean what a reader takes them to mean.

use serde_json::Value;

use super::{
    made_up,
    support::{committed, picture},
};
use crate::drawing::{
    canvas::{Area, Canvas, Shape},
    colour::{BLUE, Colour, GREEN, ORANGE},
};

/// The bars of one colour, in the order of their rows. A legend's swatch is less tall.
fn bars(canvas: &Canvas, colour: Colour) -> Vec<Area> {
    let bar = |(shape, own): &(Shape, Colour)| match *shape {
        Shape::Rectangle(area) if *own == colour && area.bottom - area.top == 16.0 => Some(area),
        _ => None,
    };
    canvas.shapes.iter().filter_map(bar).collect()
}

#[track_caller]
fn assert_in_proportion(bars: &[Area], amounts: &[f64]) {
    assert_eq!(bars.len(), amounts.len());
    let length = |bar: &Area| bar.right - bar.left;
    let scale = bars.iter().map(length).sum::<f64>() / amounts.iter().sum::<f64>();
    for (bar, amount) in bars.iter().zip(amounts) {
        assert!((length(bar) - scale * amount).abs() <= 2.0, "{amount} is {bar:?}");
    }
}

fn numbers(records: &[Value], pointer: &str) -> Vec<f64> {
    records.iter().filter_map(|record| record.pointer(pointer)?.as_f64()).collect()
}

#[test]
fn every_layouts_memory_is_on_one_scale() {
    let mut all = committed("memory");
    all.retain(|it| it["workload"] == "qwen3-30b-a3b" && it["offload"] != "all");
    let canvas = picture("memory-qwen3-30b-a3b.png", &all).canvas;
    assert_in_proportion(&bars(&canvas, GREEN), &numbers(&all, "/ranks/0/forecast/state_bytes"));
}

#[test]
fn every_offload_setting_is_on_one_scale() {
    let all = committed("timing");
    let canvas = picture("offload.png", &all).canvas;
    assert_in_proportion(&bars(&canvas, ORANGE), &numbers(&all, "/in_turn_ms"));
}

#[test]
fn a_slow_peers_bar_is_not_cut_short() {
    let times =
        [("a", "orthostep", 1.0), ("a", "peer", 2.0), ("b", "orthostep", 5.0), ("b", "peer", 60.0)];
    let canvas =
        picture("step.png", &times.map(|it| made_up::timing("step", it.0, it.1, it.2))).canvas;
    assert_in_proportion(&bars(&canvas, ORANGE), &[2.0, 12.0]);
}

#[test]
fn curves_that_coincide_each_show_in_their_own_colour() {
    let all = ["orthostep", "orthostep, again"].map(|it| made_up::training("dense", it, 0, 200));
    let canvas = picture("training.png", &all).canvas;
    let covered = |colour: Colour| -> f64 {
        let area = |(shape, own): &(Shape, Colour)| match shape {
            Shape::Polygon(it) if *own == colour => {
                let side = |a: usize| (it[a].0 - it[a + 1].0).hypot(it[a].1 - it[a + 1].1);
                side(0) * side(1)
            }
            _ => 0.0,
        };
        canvas.shapes.iter().map(area).sum()
    };
    // The upper one leaves about half of the lower one bare.
    let share = covered(BLUE) / covered(ORANGE);
    assert!((0.4..0.6).contains(&share), "{share}");
}
