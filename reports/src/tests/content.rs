//! The pictures say what the records hold, and hide no bad news.

use rstest::rstest;
use serde_json::{Value, json};

use super::{
    made_up::{self, GIB, parity, span, timing, training},
    support::{assert_says, committed, everything, picture, report, with, words},
};
use crate::pictures::workloads::SHAPES;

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
    let always = [
        "to hold 22 GiB",
        "3 GiB to 6 GiB",
        "rank 1 10 GiB",
        "Nothing was measured",
        "Activations",
    ];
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
#[case::slow_offload(vec![made_up::offload("a", 97.0)], &["2.06× as long as without, and 1.21× as long as its transfers"])]
#[case::costly_pinning(vec![made_up::host("a", 1.2)], &["adds 1.20× the pinned bytes"])]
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

#[test]
fn no_picture_sets_a_target_or_a_limit() {
    let words = report(&made_up::full_run()).to_lowercase();
    assert!(!words.contains("target") && !words.contains("limit"), "{words}");
}

#[test]
fn a_failed_parity_cell_names_its_tensor_before_any_pass() {
    let failed = made_up::failed_parity("fsdp8", "layers.0.attn.q");
    let words = report(&[made_up::own_layouts(100), vec![failed]].concat());
    let cell = "DIFFERS in layers.0.attn.q momentum, rank 3, at [5, 17], expected 0.25, found 0.5";
    assert_says(&words, &[cell, "Products wgmma 128x256", "100 of 101 checks"]);
    assert!(words.find(cell) < words.find("offload-all/fsdp4_ep4"));
}

#[rstest]
#[case::buffer(json!({"tensor": "w", "buffer": "master"}), "DIFFERS in w master")]
#[case::null(Value::Null, "DIFFERS The record names no tensor")]
fn a_mismatch_may_say_less(#[case] mismatch: Value, #[case] cell: &str) {
    let failed = with(parity("dp8", "cpu", "local", false), &[("/mismatch", mismatch)]);
    assert_says(&report(&[failed]), &[cell]);
}

#[rstest]
#[case("orthogonalize.png", committed("peers"))]
#[case("step.png", committed("peers"))]
#[case("quality-power-law.png", committed("quality"))]
#[case("parity.png", committed("parity"))]
#[case("parity.png", made_up::own_layouts(100))]
#[case("ranking-gradients.png", made_up::candidates())]
fn a_picture_fits_a_screen(#[case] name: &str, #[case] all: Vec<Value>) {
    let height = picture(name, &all).canvas.height;
    assert!(height <= 1100.0, "{height}");
}

#[rstest]
fn every_workload_is_shown_with_its_shape_and_counts_in_the_headline(
    #[values(true, false)] has_shapes: bool,
) {
    let mut records = committed("peers");
    // Release 0.1 wrote none.
    for record in records.iter_mut().filter(|_| !has_shapes) {
        record.as_object_mut().unwrap().remove("shape");
    }
    let words = words(&[picture("orthogonalize.png", &records)]);
    assert_says(&words, &["of 31 workloads"]);
    assert_eq!(words.contains("benchmark's workload of that name"), !has_shapes);
    for (name, [matrices, rows, columns]) in SHAPES {
        assert_says(&words, &[&format!("{name} {matrices} of {rows} × {columns} ")]);
    }
}

#[test]
fn the_known_shapes_are_the_benchmarks() {
    let sets: Value = include_str!("../../../bench/workloads.json").parse().unwrap();
    let sets = sets.as_object().unwrap().iter().filter(|(set, _)| *set != "step");
    let all = sets.flat_map(|(_, set)| set.as_object().unwrap().clone());
    assert_eq!(
        Value::from_iter(SHAPES.map(|it| (it.0, json!(it.1)))),
        Value::Object(all.collect())
    );
}

#[test]
fn a_records_own_shape_comes_before_the_benchmarks() {
    let words = report(&[timing("orthogonalize", "heads", "orthostep", 1.0)]);
    assert!(words.contains("8 of 768 × 3072") && !words.contains("benchmark"), "{words}");
}

#[rstest]
fn a_users_function_has_its_error_and_batching_beside_its_time(#[values(3, 30)] workloads: u32) {
    let phrases = [
        "the speed of my_newton_schulz",
        "Error against f64: orthostep 0.0027, peers 0.021",
        "4 of 768 × 1024",
        "NOT FINITE: the result of my_newton_schulz on 1 workload.",
        &format!("BATCHING changes the bits of my_newton_schulz on {workloads} workloads"),
    ];
    let words = report(&made_up::own_function(workloads));
    assert_says(&words, &phrases);
    assert_eq!(
        ["same bits", "OTHER BITS"].map(|it| words.matches(it).count()),
        [workloads as usize; 2]
    );
}

#[test]
fn a_headline_owns_up_to_workloads_that_it_cannot_count() {
    let times = [("a", "orthostep", 1.0), ("a", "peer", 2.0), ("b", "orthostep", 1.0)];
    let words = report(&times.map(|it| timing("step", it.0, it.1, it.2)));
    assert_says(
        &words,
        &["2.00× the speed of peer on a. Not compared, for want of a time: 1 workload"],
    );
}
