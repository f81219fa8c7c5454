//! The pictures say what the records hold, and hide no bad news.

use rstest::rstest;
use serde_json::{Value, json};

use super::{
    made_up::{self, GIB, kernel, parity, span, timing, training},
    support::{everything, records, reports, with, words},
};
use crate::pictures::compare;

#[track_caller]
fn assert_says(words: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(words.contains(phrase), "{phrase:?} is not in {words:?}");
    }
}

fn report(values: &[Value]) -> String {
    words(&reports(&records(values)))
}

fn comparison(before: Value, after: Value) -> String {
    words(&compare::draw(&records(&[before]), &records(&[after])))
}

#[test]
fn every_picture_states_card_driver_version_method_and_basis() {
    let all = made_up::one_of_each();
    for picture in everything(&all, &all) {
        let words = words(&[picture]);
        assert_says(&words, &["Made-up card 80GB", "driver 580.82", "orthostep 0.1.0", "Method"]);
        assert!(
            ["measured", "simulated", "forecast"].iter().any(|it| words.contains(it)),
            "{words}"
        );
        assert!(!["INEXACT", "RUNS", "UNKNOWN"].iter().any(|it| words.contains(it)), "{words}");
    }
}

#[test]
fn every_picture_warns_of_inexact_records() {
    let inexact = |record| with(record, &[("/inexact", json!(true))]);
    for picture in everything(&Vec::from_iter(made_up::one_of_each().into_iter().map(inexact)), &[])
    {
        assert_says(&words(&[picture]), &["INEXACT"]);
    }
}

/// Three ranks on two hosts. Rank 1 holds 10 GiB on its card, the others 8, and each pins 3.
fn memory(card_gib: u64, host_gib: u64) -> Value {
    let rank = |rank: u64| {
        let ledger = json!({"state_bytes": (4 + rank % 2 * 2) * GIB, "staging_bytes": GIB,
            "scratch_bytes": 0, "exchange_bytes": 0, "table_bytes": 0, "gathered_bytes": 0,
            "spare_bytes": 0, "pinned_bytes": 3 * GIB});
        json!({"rank": rank, "weight_bytes": 2 * GIB, "gradient_bytes": GIB, "forecast": ledger})
    };
    let changes = [
        ("/ranks", json!([0, 1, 2].map(rank))),
        ("/ranks_a_host", json!(2)),
        ("/device_capacity_bytes", json!(card_gib * GIB)),
        ("/host_capacity_bytes", json!(host_gib * GIB)),
    ];
    with(made_up::memory("fsdp3", "state", 3, 3), &changes)
}

#[rstest]
#[case::just_fits(22, 70, "Within capacity: 1 of 1")]
#[case::card_too_small(20, 70, "110%, OVER")]
#[case::host_too_small(22, 69, "Within capacity: 0 of 1")]
fn memory_counts_the_fullest_card_and_host_with_other_bytes(
    #[case] card_gib: u64,
    #[case] host_gib: u64,
    #[case] verdict: &str,
) {
    let always = ["to hold 22 GiB", "3 GiB to 6 GiB a host", "Nothing was measured", "Activations"];
    assert_says(&report(&[memory(card_gib, host_gib)]), &[&always[..], &[verdict]].concat());
}

#[test]
fn a_ledger_that_departs_from_its_forecast_is_flagged() {
    let record = made_up::memory("fsdp8", "none", 8, 8);
    assert!(!report(std::slice::from_ref(&record)).contains("off forecast"));
    let record = with(record, &[("/ranks/7/measured/spare_bytes", json!(1))]);
    assert_says(&report(&[record]), &["1 rank off forecast", "simulated"]);
}

#[test]
fn speed_is_the_geometric_mean_against_each_best_peer() {
    let times = [("a", "orthostep", 1.0), ("a", "slow", 9.0), ("a", "fast", 8.0)];
    let times = [&times[..], &[("b", "fast", 1.0), ("b", "orthostep", 2.0)]].concat();
    let all = Vec::from_iter(times.iter().map(|it| timing("step", it.0, it.1, it.2)));
    let phrases = ["at 2.00× the speed", "ahead on 1 of 2", "0.500×, on b", "faster than ours"];
    assert_says(&report(&all), &phrases);
}

#[test]
fn overlap_counts_streams_and_not_spans() {
    let spans = json!([
        span("compute", "product", 10.0, 15.0),
        span("compute", "product", 11.0, 16.0),
        span("fetch", "fetch", 14.0, 20.0),
    ]);
    let words = report(&[with(made_up::timeline(0, 1, 1), &[("/spans", spans)])]);
    assert_says(&words, &["takes 10.00 ms", "busy for 60% of it", "more streams for 20%"]);
}

#[test]
fn the_slowest_of_many_ranks_is_shown() {
    let all = Vec::from_iter((0..8).map(|rank| made_up::timeline(rank, 1024, 2)));
    assert_says(&report(&all), &["Rank 6: ", "Shown: 4 of 1,024 ranks", "SIMULATED"]);
}

#[test]
fn final_loss_is_over_the_last_tenth_and_judged_by_the_seeds() {
    let run = |optimizer, seed, last: f64| {
        let end = [("/loss/18", json!(last - 0.5)), ("/loss/19", json!(last + 0.5))];
        with(training("dense", optimizer, seed, 20), &end)
    };
    let words = |peer: f64| {
        let ours = [run("orthostep", 0, 2.9), run("orthostep", 1, 3.1)];
        report(&[ours, [run("peer", 0, peer), run("peer", 1, peer)]].concat())
    };
    assert_says(&words(3.1), &["2.900 to 3.100", "0.10 apart, within the spread between seeds"]);
    assert_says(&words(4.0), &["final loss −25%", "1.0 apart, BEYOND", "peak memory 0.750×"]);
}

fn other_run(record: Value) -> Value {
    with(record, &[("/environment/run", json!("another"))])
}

#[rstest]
#[case::failure_then_pass(
    vec![parity("dp8", "cpu", "local", false), parity("dp8", "cpu", "local", true)],
    &["BITS DIFFER in 1 check", "1 repeated record", "identical reduced gradients"]
)]
#[case::two_models_in_one_case(
    vec![
        parity("dp8", "cpu", "local", true),
        with(parity("dp8", "cuda", "local", true), &[("/model", json!("other"))]),
    ],
    &["2 of 2 checks made. Not run: 2"]
)]
#[case::mixed_runs(
    vec![timing("step", "a", "orthostep", 1.0), other_run(timing("step", "a", "peer", 2.0))],
    &["MIXED RUNS"]
)]
#[case::slow_offload(vec![made_up::offload("a", 97.0)], &["1.21× the bound, MISSES"])]
#[case::costly_pinning(vec![made_up::host("a", 1.2)], &["OVER THE LIMIT: 1 of 1"])]
#[case::many_ranks(vec![made_up::layout(1024, "pipeline")], &["Forecast: ", "stated 200 GB/s"])]
#[case::diverged_iteration(
    vec![with(made_up::quality("classic", "gram", "bf16"), &[("/error/2", Value::Null)])],
    &["DIVERGED: 1 of 1", "diverged at 3"]
)]
#[case::diverged_seed(
    vec![
        training("dense", "orthostep", 0, 9),
        with(training("dense", "orthostep", 1, 9), &[("/loss/3", Value::Null)]),
        training("dense", "peer", 0, 9),
    ],
    &["DIVERGED: 1 of 3", "final loss n/a", "UNEQUAL"]
)]
fn bad_news_is_said(#[case] all: Vec<Value>, #[case] phrases: &[&str]) {
    assert_says(&report(&all), phrases);
}

#[rstest]
#[case::faster(timing("step", "a", "orthostep", 8.0), "Time: −20%. Matched: 1")]
#[case::noise(timing("step", "a", "orthostep", 10.2), "+2.0%, within spread")]
#[case::unmatched(timing("step", "b", "orthostep", 10.0), "Only before: 1. Only after: 1")]
#[case::other_run(other_run(timing("step", "a", "orthostep", 10.0)), "DIFFERENT RUNS")]
fn a_comparison_says_what_changed(#[case] after: Value, #[case] phrase: &str) {
    assert_says(&comparison(timing("step", "a", "orthostep", 10.0), after), &[phrase]);
}

#[test]
fn a_shipped_kernel_meets_its_edited_build() {
    let words = comparison(kernel("product", "shipped", 1.0), kernel("product", "edited", 0.5));
    assert_says(&words, &["Time: −50%. Matched: 1", "before, shipped", "after, edited"]);
}

#[test]
fn a_changed_digest_is_flagged_though_both_sides_pass() {
    let before = parity("dp8", "cpu", "local", true);
    let after = with(before.clone(), &[("/digest", json!("0bad"))]);
    assert_says(&comparison(before, after), &["Changed: 1", "digest 0bad (changed)"]);
}
