//! No text leaves its picture or touches other text, whatever the records hold.

use std::{env, path::PathBuf};

use rstest::rstest;
use serde_json::{Value, json};

use super::{
    made_up,
    support::{committed, each_leaf, everything, with},
};
use crate::{
    drawing::canvas::{Area, Canvas, Shape, WIDTH},
    files,
    pictures::Picture,
};

fn changed(records: Vec<Value>, mut change: impl FnMut(&str, &mut Value)) -> Vec<Value> {
    let mut all = Value::Array(records);
    each_leaf("", &mut all, &mut change);
    serde_json::from_value(all).unwrap()
}

fn ordinary() -> Vec<Picture> {
    let after = changed(made_up::full_run(), |key, leaf| match key {
        "ms" | "spread_ms" => *leaf = json!(leaf.as_f64().unwrap().powf(0.97)),
        "run" | "kernels" | "build" => *leaf = json!("edited"),
        "workload" if leaf == "ragged" => *leaf = json!("new"),
        _ => {}
    });
    everything(&made_up::full_run(), &after)
}

/// What a user's own functions, layouts and kernels lead to.
fn own() -> Vec<Picture> {
    let mut all =
        [made_up::own_function(3), made_up::own_layouts(100), committed("kernels")].concat();
    all.push(made_up::failed_parity("fsdp8", "model.layers.12.mlp.experts.gate_up_proj"));
    everything(&all, &made_up::check_of_an_edit())
}

fn many() -> Vec<Picture> {
    let names = Vec::from_iter(
        (0..30).map(|place| format!("{place},-4.775,2.0315;3.1,-4.2,1.9;2.9,-3.7,1.6")),
    );
    let mut all = made_up::own_function(30);
    for (name, place) in names.iter().zip(1..) {
        let gflop = f64::from(place);
        all.push(made_up::ranking(name, 5, gflop, Some(0.9 / gflop)));
        all.push(with(
            made_up::quality(name, "gram", "f16"),
            &[("/shape/0", json!(1 + place % 2))],
        ));
        all.push(made_up::training("dense", &format!("rule {place}"), 0, 40));
        all.push(made_up::parity("dp8", "cuda", &place.to_string(), place % 7 > 0));
    }
    everything(&all, &all)
}

fn h100() -> Vec<Picture> {
    let files = ["memory", "parity", "peers", "quality", "timeline", "timing", "training"];
    everything(&files.map(committed).concat(), &committed("peers"))
}

fn least() -> Vec<Picture> {
    everything(&made_up::one_of_each(), &[])
}

fn long_names() -> Vec<Picture> {
    let fixed = ["job", "offload", "mode", "stream", "build", "registration"];
    let all = changed(made_up::full_run(), |key, leaf| {
        if let Some(name) = leaf.as_str().filter(|it| !fixed.contains(&key) && *it != "orthostep") {
            *leaf = json!(format!("Größe-модель-模型/{}\n{name}", "WideWords_".repeat(12)));
        }
    });
    let all = Vec::from_iter(all.into_iter().map(|it| with(it, &[("/inexact", json!(true))])));
    everything(&all, &all)
}

/// Every size and time at one value, except what must not be zero.
fn uniform(bytes: u64, amount: f64) -> Vec<Picture> {
    let mut all = made_up::one_of_each();
    all.push(made_up::timing("step", "dense-1b", "peer", 1.0));
    let extreme = changed(all.clone(), |key, leaf| match key {
        _ if key.ends_with("capacity_bytes") => *leaf = json!(1),
        _ if key.ends_with("bytes") => *leaf = json!(bytes),
        "singular_values" | "error" | "distance" | "worst_distance" => {
            *leaf = json!(amount.powi(25))
        }
        "gflop" => *leaf = json!(amount.max(1e-12)),
        "loss" => *leaf = json!(-amount.powi(8)),
        _ if key.ends_with("ms") || key.ends_with("_ns") => *leaf = json!(amount),
        _ => {}
    });
    everything(&extreme, &all)
}

fn empty_lists() -> Vec<Picture> {
    let quality = made_up::quality("classic", "gram", "f16");
    let all = [
        with(made_up::timeline(0, 1, 1), &[("/spans", json!([]))]),
        with(quality, &[("/error", json!([])), ("/singular_values", json!([[]]))]),
        made_up::timing("step", "", "peer", 1.0),
    ];
    everything(&all, &all)
}

/// Whether every shape lies on the page, which a coordinate that is not a number does not.
pub fn is_on_page(canvas: &Canvas) -> bool {
    let inside =
        |&(x, y): &(f64, f64)| (0.0..WIDTH).contains(&x) && (0.0..canvas.height).contains(&y);
    canvas.shapes.iter().all(|(shape, _)| match shape {
        Shape::Rectangle(area) => {
            [(area.left, area.top), (area.right, area.bottom)].iter().all(inside)
        }
        Shape::Polygon(corners) => corners.iter().all(inside),
    })
}

fn overlap(a: Area, b: Area) -> bool {
    a.left.max(b.left) < a.right.min(b.right) && a.top.max(b.top) < a.bottom.min(b.bottom)
}

/// Names may be shortened to fit, and they are never this short.
fn is_cut_figure(words: &str) -> bool {
    words.contains('…') && words.chars().count() < 10
}

#[rstest]
#[case::ordinary(ordinary())]
#[case::own(own())]
#[case::many(many())]
#[case::h100(h100())]
#[case::least(least())]
#[case::long_names(long_names())]
#[case::zeros(uniform(0, 0.0))]
#[case::tiny(uniform(1, 1e-12))]
#[case::huge(uniform(1 << 53, 1e12))]
#[case::empty_lists(empty_lists())]
fn text_stays_inside_and_apart(#[case] pictures: Vec<Picture>) {
    assert!(!pictures.is_empty());
    for Picture { name, canvas } in pictures {
        assert!(is_on_page(&canvas), "{name}");
        for (place, text) in canvas.texts.iter().enumerate() {
            let area = text.area;
            let inside = area.left >= 8.0 && area.right <= WIDTH - 8.0;
            assert!(inside && area.top >= 0.0 && area.bottom <= canvas.height, "{name}: {text:?}");
            let touched = canvas.texts[..place].iter().find(|other| overlap(other.area, area));
            assert!(touched.is_none(), "{name}: {text:?} touches {touched:?}");
            assert!(!is_cut_figure(&text.words), "{name}: {text:?}");
            let mut words = text.words.split(|letter: char| !letter.is_alphabetic());
            assert!(words.all(|word| word != "NaN" && word != "inf"), "{name}: {text:?}");
        }
    }
}

#[test]
#[ignore = "writes pictures to look at, into the folder ORTHOSTEP_GALLERY"]
fn gallery() {
    let folder = PathBuf::from(env::var_os("ORTHOSTEP_GALLERY").expect("set ORTHOSTEP_GALLERY"));
    let sets = [("ordinary", ordinary()), ("least", least()), ("long", long_names())];
    let more = [("own", own()), ("many", many()), ("h100", h100()), ("zeros", uniform(0, 0.0))];
    for (name, pictures) in sets.into_iter().chain(more) {
        assert_eq!(files::save(&pictures, &[], &folder.join(name)).unwrap().len(), pictures.len());
    }
}
