//! `quality` and `ranking` name the right winner.

use rstest::rstest;
use serde_json::{Value, json};

use super::{
    made_up::{self, ranking},
    support::{assert_says, committed, report, with},
};

/// One iteration, which ends at these singular values.
fn ending(table: &str, values: Value) -> Value {
    let changes = [("/singular_values", json!([[0.5, 0.1], values])), ("/error", json!([0.001]))];
    with(made_up::quality(table, "gram", "f16"), &changes)
}

#[rstest]
// `a` has the lesser mean difference, and `b` the lesser root mean square.
#[case::root_mean_square(
    json!([1.0, 0.7]), json!([1.2, 0.8]), ": b (gram, f16) wins It ends 0.200"
)]
#[case::tied(
    json!([1.1, 0.9]), json!([1.101, 0.899]), "a (gram, f16) wins, as good as tied with 1 other"
)]
#[case::not_finite(json!([null, 1.0]), json!([0.5, 0.5]), ": b (gram, f16) wins It ends 0.500")]
#[case::blown_up(json!([1e200, 1.0]), json!([30.0, 1.0]), ": no winner")]
fn quality_is_won_by_the_nearest(#[case] a: Value, #[case] b: Value, #[case] verdict: &str) {
    assert_says(&report(&[ending("a", a), ending("b", b)]), &[verdict]);
}

#[test]
fn a_setting_that_diverged_on_the_way_never_wins() {
    let lost = with(ending("a", json!([1.0, 1.0])), &[("/error/0", Value::Null)]);
    assert_says(&report(&[lost, ending("b", json!([0.5, 0.5]))]), &[": b (gram, f16) wins"]);
}

#[test]
fn each_shape_has_its_own_winner() {
    let other = with(ending("b", json!([0.5, 0.5])), &[("/shape", json!([2, 9]))]);
    let words = report(&[ending("a", json!([1.0, 1.0])), other]);
    assert_says(&words, &["768 × 3072: a (gram, f16) wins.", "2 × 9: b (gram, f16) wins."]);
}

#[test]
fn the_committed_quality_has_three_leaders() {
    let title = "quintic (standard, bf16) wins, as good as tied with 2 others";
    let finding = "quintic (standard, f16) has the least rounding error. Next is polar-express";
    assert_says(&report(&committed("quality")), &[title, "ends 0.0676", finding]);
}

fn candidates(default: &str) -> Vec<Value> {
    let all = [
        ("lost", 50.0, None),
        ("cheap", 100.0, Some(0.4)),
        ("plain", 200.0, Some(0.3)),
        ("better", 200.0, Some(0.2)),
        ("wasteful", 250.0, Some(0.25)),
        ("costly", 300.0, Some(0.1)),
    ];
    let record = |(name, gflop, distance)| {
        with(ranking(name, 5, gflop, distance), &[("/default", json!(name == default))])
    };
    all.map(record).into()
}

#[rstest]
#[case("plain", &[": better (5 steps, gram, f16) wins", "0.300: distance −33%, cost same"])]
#[case("wasteful", &[": better (5 steps, gram, f16) wins", "cost −20%"])]
#[case("cheap", &[": cheap (5 steps, gram, f16) wins", "It is the default"])]
#[case("none of them", &[": costly (5 steps, gram, f16) wins", "Of all, "])]
#[case("lost", &[": no winner", "DIVERGED: the default"])]
fn a_ranking_is_won_within_the_defaults_cost(#[case] default: &str, #[case] phrases: &[&str]) {
    let words = report(&candidates(default));
    assert_says(&words, phrases);
    assert_says(&words, &["Diverged: 1 of 6 candidates", "on 3 of 48"]);
}

#[test]
fn the_frontier_has_those_that_nothing_as_cheap_beats() {
    let words = report(&candidates("none of them"));
    let rows = words.split_once("Frontier").unwrap().1;
    let place = |name| rows.find(&format!("{name} (5 steps"));
    assert_eq!(["plain", "wasteful"].map(place), [None; 2]);
    assert!(["cheap", "better", "costly"].map(|name| place(name).unwrap()).is_sorted());
}

#[test]
fn a_candidate_that_diverged_on_any_matrix_never_wins() {
    let partly = with(ranking("a", 5, 1.0, Some(0.01)), &[("/diverged", json!(1))]);
    assert_says(&report(&[partly, ranking("b", 5, 1.0, Some(0.5))]), &[": b (5 steps"]);
}

#[test]
fn tables_written_in_rows_are_numbered_and_spelt_out() {
    let rows = |middle| format!("3.4445,-4.775,2.0315;{middle},-4.2,1.9;1.875,-1.25,0.375");
    let all = [(3, 0.2), (4, 0.1)].map(|it| ranking(&rows(it.0), 3, 1.0, Some(it.1)));
    let notes = format!("table 1 {} table 2 {}", rows(4), rows(3));
    assert_says(&report(&all), &[": table 1 (3 steps", &notes]);
}

#[test]
fn a_cheaper_candidate_that_is_as_good_as_tied_is_named() {
    let words = report(&[ranking("a", 5, 100.0, Some(0.2)), ranking("b", 4, 80.0, Some(0.202))]);
    assert_says(&words, &[": a (5 steps", "and cheaper: b (4 steps, gram, f16), cost −20%"]);
}
