//! `quality` on all the matrices of a file, and its fitted tables.

use orthostep::DType;
use orthostep::lab::{Array, files};
use serde_json::{Value, json};

use crate::command::Folder;
use crate::support::*;

/// A matrix of 8 by 24 with these singular values, and zeros for the rest.
fn diagonal(values: &[f32]) -> Vec<f32> {
    let at = |index: usize| values.get(index / 24).filter(|_| index / 24 == index % 24);
    (0..8 * 24).map(|index| at(index).copied().unwrap_or(0.0)).collect()
}

fn folder_with(tensors: &[(&str, &[usize], Vec<f32>)]) -> Folder {
    let folder = Folder::new();
    let arrays = tensors.iter().map(|it| (it.0, Array::from_values(DType::F32, it.1, &it.2)));
    let arrays = Vec::from_iter(arrays);
    let named = Vec::from_iter(arrays.iter().map(|(name, array)| (*name, array)));
    files::write(&folder.path("all.safetensors"), &named, None).unwrap();
    folder
}

fn quality(folder: &Folder, flags: &str) -> Finished {
    folder.run(&format!("quality --backend cpu all.safetensors {flags}"))
}

fn find<'a>(records: &'a [Value], table: &str, steps: usize) -> &'a Value {
    let fits = |it: &&Value| it["coefficients"] == table && it["steps"] == steps;
    records
        .iter()
        .filter(fits)
        .find(|it| it["method"] == "standard" && it["operand"] == "f16")
        .unwrap()
}

#[test]
fn distances_and_costs_are_those_that_the_polynomial_gives() {
    let folder = folder_with(&[
        ("experts.w", &[2, 8, 24], [diagonal(&[3.0; 4]), diagonal(&[])].concat()),
        ("lm_head.weight", &[8, 24], diagonal(&[1.0])),
        ("up", &[8, 24], diagonal(&[4.0, 3.0])),
        ("wide", &[4097, 4097], vec![0.0; 4097 * 4097]),
    ]);
    let finished =
        quality(&folder, "--json --coefficients 1.5,-0.5,0 --coefficients 3,0,0 --out q");
    let records = finished.records();
    assert_says(
        &finished.stderr,
        &[
            "left out 1 that go to AdamW",
            "experts.w[1], which is all zeros",
            "left out: tensor wide",
        ],
    );
    assert!(folder.read("q/ranking-all.png").starts_with(b"\x89PNG"));

    let (mut flat, mut pair) = (0.5f64, [0.8f64, 0.6]);
    for steps in 1..=2 {
        let step = |x: f64| 1.5 * x - 0.5 * x.powi(3);
        (flat, pair) = (step(flat), pair.map(step));
        let other = (1.0 - pair[0]).hypot(1.0 - pair[1]) / 2f64.sqrt();
        let record = find(&records, "1.5,-0.5,0", steps);
        let near = |field: &str, value: f64| (record[field].as_f64().unwrap() - value).abs() < 1e-3;
        assert!(near("distance", (1.0 - flat + other) / 2.0), "{record}");
        assert!(
            near("worst_distance", 1.0 - flat) && record["worst"] == "experts.w[0]",
            "{record}"
        );
        // Each step of each of the two matrices costs (3α + 1)·n³.
        assert_eq!(
            (record["gflop"].as_f64().unwrap() * 1e9).round(),
            (steps * 2 * 10 * 512) as f64
        );
    }
    // One step takes 0.5 to 1.5, and 0.8 to 2.4.
    let steep = find(&records, "3,0,0", 1);
    assert_eq!(
        [&steep["diverged"], &steep["worst"], &steep["distance"]],
        [&json!(1), &json!("up"), &json!(null)]
    );
    assert_says(
        quality(&folder, "--coefficients 3,0,0").stdout,
        &["DIVERGED on 2 of 2", "All diverge"],
    );
}

#[test]
fn the_winner_costs_no_more_than_the_default_and_its_flags_run() {
    let folder = folder_with(&[("up", &[24, 80], noise(&[24, 80], 1).values())]);
    let flags = "--rank --ns-steps 6 --fit 0.05";
    let records = quality(&folder, &format!("{flags} --json")).records();
    let defaults = Vec::from_iter(records.iter().filter(|it| it["default"] == true));
    assert_eq!((defaults.len(), &defaults[0]["restarts"]), (1, &json!([2])));
    let number = |record: &Value, field: &str| record[field].as_f64().unwrap_or(f64::INFINITY);
    let affordable =
        records.iter().filter(|it| number(it, "gflop") <= number(defaults[0], "gflop"));
    let best =
        affordable.min_by(|a, b| number(a, "distance").total_cmp(&number(b, "distance"))).unwrap();
    assert!(number(best, "distance") < number(defaults[0], "distance") / 4.0, "{best}");

    let text = quality(&folder, flags).stdout.replace('\'', "");
    let winner = text.lines().find_map(|line| line.split_once("defaults cost: ")).unwrap().1;
    let table = format!(
        "--coefficients {} --ns-steps {}",
        best["coefficients"].as_str().unwrap(),
        best["steps"]
    );
    assert!(winner.starts_with(&table), "{winner}");
    let run = folder.run(&format!("orthogonalize --backend cpu all.safetensors --out u {winner}"));
    assert_eq!(run.status, Some(0), "{}", run.stderr);
}

#[test]
fn what_cannot_be_ranked_or_fitted_is_refused() {
    let zeros = || diagonal(&[]);
    let folder = folder_with(&[("a", &[8, 24], zeros()), ("b", &[8, 24], zeros())]);
    for (flags, words) in [
        ("", "no matrix to rank on"),
        ("--index 1", "needs --tensor"),
        ("--fit 0", "from 1e-12"),
        ("--fit nan", "below 1"),
        ("--fit 1e-3 --fit-margin 0.9", "from 1 to 2"),
    ] {
        let finished = quality(&folder, flags);
        assert_says(finished.stderr, &[words]);
        assert_eq!(finished.status, Some(2));
    }
}
