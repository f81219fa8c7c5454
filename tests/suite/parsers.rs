//! Fuzzing of layout names, routes and coefficient tables. Checkpoint keys and the rendezvous's frames
//! are private, and are fuzzed beside their parsers. `PROPTEST_CASES` makes a run longer.

use orthostep::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::string::string_regex;
use proptest::test_runner::RngSeed;

use crate::support::{run, with};

const SIZE: &str = "([1-4]|[1-4]|[0-9]{1,2}|[-+ ]?[0-9]{0,20}|1638[45]|4194304|9223372036854775808|18446744073709551615)";
const REAL: &str = r"( ?-?[0-9]\.[0-9]{1,18}|-?[0-9]|[-+]?[0-9]?\.?(e-?[0-9]{1,3})?|-?inf|NaN)";

/// Text of the grammar, as it is or with some of it replaced by anything.
fn near(grammar: &str) -> impl Strategy<Value = String> + use<> {
    let edit = proptest::option::weighted(0.3, (0..40usize, 0..3usize, "[-_x:,;= 0-9]|.{0,2}"));
    (string_regex(grammar).unwrap(), edit).prop_map(|(mut text, edit)| {
        if let Some((at, len, other)) = edit {
            text.replace_range(at.min(text.len())..(at + len).min(text.len()), &other);
        }
        text
    })
}

fn layouts() -> impl Strategy<Value = String> {
    near(&format!(
        "(pp{SIZE}_)?(single|(dp|fsdp|zero){SIZE}|hsdp({SIZE}x{SIZE})?)(_ep{SIZE})?(_tp{SIZE})?"
    ))
}

fn routes() -> impl Strategy<Value = String> {
    near(&format!(
        "adamw|(matrix|stack)(:transposed)?(:columns)?(:(interleaved=|blocks=)?{SIZE}(,{SIZE}){{0,2}})?"
    ))
}

fn tables() -> impl Strategy<Value = String> {
    near(&format!(
        "classic|quintic|polar-express|({REAL},{REAL},{REAL};){{0,2}}{REAL},{REAL},{REAL};?"
    ))
}

/// One step on the CPU, which must give the oracle's bits or be refused.
fn steps_or_is_refused(route: Route, shape: &[usize], options: &Options) {
    let routing = with(|routing: &mut Routing| routing.overrides.push(("w".into(), route)));
    if let (Ok(model), Ok(())) =
        (lab::Model::of(&[("w", shape)]).routed(&routing), options.validate())
    {
        run(&Device::cpu(), &lab::Problem::random(model, options, 1, 0), "single");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn fuzz_a_layout_gives_every_element_to_some_rank(name in layouts(), shape in vec(0..6usize, 0..5), stack: bool) {
        let layout = match name.parse::<Layout>() {
            Ok(layout) => layout,
            Err(error) => {
                prop_assert!(error.to_string().contains(&name));
                return Ok(());
            }
        };
        prop_assert_eq!(layout.to_string(), name);
        prop_assert!((1..=16_384).contains(&layout.world_size()));
        let stages = layout.assign_stages(&["wte", "h.0.w", "h.7.w", "head"]);
        prop_assert!(stages.is_sorted() && stages[3] < layout.stages());
        let route = if stack { Route::Stack } else { Route::Matrix };
        let sharding = layout.sharding("w2", &shape, &route).unwrap();
        prop_assert_eq!(sharding.world_size(), layout.stage_size());
        let len = |rank| match sharding.block(&shape, rank).unwrap() {
            Block::Flat { elements, .. } => elements.len(),
            block => block.shape().iter().product(),
        };
        let axes = sharding.mesh().iter().zip(sharding.placements());
        let copies: usize = axes.filter(|axis| *axis.1 == Placement::Replicate).map(|axis| axis.0).product();
        prop_assert_eq!((0..layout.stage_size()).map(len).sum::<usize>(), copies * shape.iter().product::<usize>());
    }

    #[test]
    fn fuzz_a_route_is_written_as_it_is_read_and_steps(text in routes(), shape in vec(0..7usize, 1..5)) {
        if let Ok(route) = text.parse::<Route>() {
            prop_assert_eq!(&route.to_string().parse(), &Ok(route.clone()));
            steps_or_is_refused(route, &shape, &Options::default());
        }
    }

    #[test]
    fn fuzz_a_route_checks_any_shape(
        text in routes(),
        shape in vec(prop_oneof![0..5usize, (0..64u32).prop_map(|bits| 1 << bits)], 0..4),
    ) {
        if text.parse::<Route>().is_ok_and(|route| route.check("w", &shape).is_ok()) {
            prop_assert!(shape.iter().map(|&size| size as f64).product::<f64>() <= 2f64.powi(40));
        }
    }

    #[test]
    fn fuzz_a_table_is_written_as_it_is_read_and_steps(text in tables()) {
        if let Ok(table) = text.parse::<Coefficients>() {
            let again: Coefficients = table.to_string().parse().unwrap();
            prop_assert_eq!(format!("{again:?}"), format!("{table:?}"));
            let mut options = Options::default();
            (options.iteration.coefficients, options.iteration.steps) = (table, 1);
            steps_or_is_refused(Route::Matrix, &[2, 3], &options);
        }
    }
}
