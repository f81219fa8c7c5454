//! A comparison pairs the right records, and says what changed.

use rstest::rstest;
use serde_json::{Value, json};

use super::{
    made_up::{self, kernel, parity, ranking, timing},
    support::{assert_says, committed, records, with, words},
};
use crate::pictures::compare;

fn comparison(before: &[Value], after: &[Value]) -> String {
    words(&compare::draw(&records(before), &records(after)))
}

fn step(workload: &str, ms: f64) -> Value {
    timing("step", workload, "orthostep", ms)
}

#[rstest]
#[case::faster(step("a", 8.0), "Time: −20%. Matched: 1")]
#[case::noise(step("a", 10.2), "+2.0% within spread")]
#[case::unmatched(step("b", 10.0), "Only before: 1. Only after: 1")]
#[case::other_run(
    with(step("a", 10.0), &[("/environment/run", json!("another"))]), "DIFFERENT RUNS"
)]
fn a_comparison_says_what_changed(#[case] after: Value, #[case] phrase: &str) {
    assert_says(&comparison(&[step("a", 10.0)], &[after]), &[phrase]);
}

#[test]
fn the_committed_kernels_meet_the_edited_ones_of_a_check() {
    let words = comparison(&committed("kernels"), &made_up::check_of_an_edit());
    let counts = "Time: −10%. Matched: 12. Only before: 12. Only after: 0.";
    assert_says(&words, &[counts, "shipped → edited", "product 0.7859 ms 0.7073"]);
}

const SHIPPED: (&str, f64) = ("shipped", 1.0);

#[rstest]
#[case::one_each(&[SHIPPED], &[("edited", 0.5)], "−50%", "shipped → edited")]
#[case::both_after(&[SHIPPED], &[("shipped", 0.9), ("edited", 0.5)], "−50%", "shipped → edited")]
#[case::edited_first(&[SHIPPED], &[("edited", 0.5), ("shipped", 0.9)], "−50%", "shipped → edited")]
#[case::two_edits(
    &[SHIPPED, ("edited", 0.8)], &[SHIPPED, ("edited", 0.6)], "−25%", "product, edited"
)]
#[case::edit_undone(&[SHIPPED, ("edited", 0.8)], &[SHIPPED], "+25%", "edited → shipped")]
#[case::two_releases(&[SHIPPED], &[("shipped", 0.9)], "−10%", "product, shipped")]
fn a_side_with_edited_kernels_is_about_those(
    #[case] before: &[(&str, f64)],
    #[case] after: &[(&str, f64)],
    #[case] change: &str,
    #[case] builds: &str,
) {
    let side =
        |all: &[(&str, f64)]| Vec::from_iter(all.iter().map(|it| kernel("product", it.0, it.1)));
    let finding = format!("Time: {change}. Matched: 1. Only before: 0. Only after: 0.");
    assert_says(&comparison(&side(before), &side(after)), &[&finding, builds]);
}

#[test]
fn a_kernel_that_the_edit_no_longer_runs_does_not_meet_itself() {
    let before = [kernel("product", "shipped", 1.0)];
    let after = [kernel("product", "shipped", 1.0), kernel("resident", "edited", 0.5)];
    assert_says(&comparison(&before, &after), &["Matched: 0. Only before: 1. Only after: 1."]);
}

#[test]
fn a_changed_digest_is_flagged_though_both_sides_pass() {
    let before = parity("dp8", "cpu", "local", true);
    let after = with(before.clone(), &[("/digest", json!("0bad"))]);
    assert_says(&comparison(&[before], &[after]), &["Changed: 1", "digest 0bad (changed)"]);
}

#[test]
fn a_new_parity_failure_names_its_tensor() {
    let (before, after) =
        (parity("dp8", "cuda", "local", true), made_up::failed_parity("dp8", "w"));
    assert_says(
        &comparison(&[before], &[after]),
        &["Changed: 1", "DIFFERS in w", "BAD VERDICT in 1 record"],
    );
}

#[test]
fn candidates_are_matched_by_their_restarts_too() {
    let candidate = |restarts: Value, distance| {
        with(ranking("classic", 5, 400.0, distance), &[("/restarts", restarts)])
    };
    let before = [candidate(json!([]), Some(0.2)), candidate(json!([2]), Some(0.2))];
    let after = [candidate(json!([2]), Some(0.1)), candidate(json!([]), None)];
    assert_says(&comparison(&before, &after), &["Distance: −50%. Matched: 2", "diverged"]);
}
