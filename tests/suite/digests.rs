//! Digests recorded on an H100, which tie the oracle and the CPU backend to the hardware.

use std::collections::BTreeMap;

use orthostep::lab::parity::{Sweep, Variation};
use orthostep::lab::{Entry, Model, Problem, RankRunner, reference};
use orthostep::*;
use serde_json::{Value, json};

use crate::support::*;

pub fn recorded(name: &str) -> String {
    let record: Value = serde_json::from_str(include_str!("../data/digests.json")).unwrap();
    record["digests"][name]
        .as_str()
        .unwrap_or_else(|| panic!("{name} has not been recorded"))
        .into()
}

/// Between them: every tile shape's full, partial and diagonal tiles, more stages than the ring
/// holds, rows that need padding, and more tiles than there are multiprocessors.
fn shapes() -> Model {
    let mut model = Model::of(&[
        ("one", &[1, 1]),
        ("row", &[1, 37]),
        ("column", &[37, 1]),
        ("empty", &[0, 5]),
        ("tiny", &[7, 13]),
        ("flat", &[4, 64]),
        ("square", &[130, 130]),
        ("ragged", &[263, 523]),
        ("tall", &[600, 72]),
        ("conv", &[32, 1, 3, 3]),
        ("experts.wide", &[300, 16, 40]),
        ("experts.tall", &[2, 3, 136, 65]),
        ("norm", &[5000]),
        ("scalar", &[]),
    ]);
    // The rules would take these for vectors.
    for entry in &mut model.tensors {
        if ["one", "row", "column"].contains(&entry.name.as_str()) {
            entry.route = Route::Matrix;
        }
    }
    model
}

fn problems() -> BTreeMap<String, Problem> {
    let mut all = BTreeMap::new();
    for (method, operand) in [
        (Method::Standard, DType::F16),
        (Method::Standard, DType::Bf16),
        (Method::Gram, DType::F16),
    ] {
        let options = with(|options: &mut Options| {
            (options.iteration.method, options.iteration.operand) = (method, operand)
        });
        all.insert(format!("shapes-{method}-{operand}"), Problem::random(shapes(), &options, 2, 1));
    }

    let small = Model::of(&[("wide", &[24, 100]), ("tall", &[50, 45]), ("bias", &[50])]);
    for &preset in Preset::ALL {
        all.insert(
            format!("preset-{preset}"),
            Problem::random(small.clone(), &Options::preset(preset), 3, 2),
        );
    }
    let long = with(|options: &mut Options| {
        (options.iteration.coefficients, options.iteration.steps) = (Coefficients::PolarExpress, 9);
        (options.scale, options.adamw.lr, options.adamw.betas) =
            (Scale::Ratio, Some(0.1), (0.5, 0.999));
    });
    all.insert("polar-express-9-steps".into(), Problem::random(small.clone(), &long, 3, 3));

    for (weight, momentum, master, gradient) in [
        (DType::F32, DType::Bf16, false, DType::F16),
        (DType::Bf16, DType::F32, false, DType::F32),
        (DType::Bf16, DType::Bf16, true, DType::Bf16),
    ] {
        let tensors =
            small.tensors.iter().map(|entry| Entry { dtype: weight, ..entry.clone() }).collect();
        let options = with(|options: &mut Options| {
            (options.momentum_type, options.master_weights) = (momentum, master)
        });
        let problem =
            Problem::random(Model { tensors }, &options, 3, 4).map_gradients(move |_, _, g| {
                Some(orthostep::lab::Array::from_values(gradient, &g.shape, &g.values()))
            });
        all.insert(format!("weight-{weight}-momentum-{momentum}-gradient-{gradient}"), problem);
    }

    // Sizes from subnormal to the guard's limit, and more block sums than there are lanes.
    let extreme = Problem::random(
        Model::of(&[("wide", &[9, 120_000]), ("norm", &[999])]),
        &Options::default(),
        2,
        5,
    )
    .map_gradients(|_, entry, g| {
        let range = if entry.shape.len() == 2 { 235 } else { 195 };
        Some(mapped(&g, |index, value| {
            value * f32::from_bits(((index % range).saturating_sub(10) as u32 + 1) << 23)
        }))
    });
    all.insert("extreme-sizes".into(), extreme);

    let sweep = Sweep {
        model: Model::built_in("tiny-moe").unwrap(),
        options: Options::default(),
        settings: Settings::default(),
        steps: 2,
        seed: 0,
    };
    all.insert("tiny-moe".into(), sweep.problem(Variation::Plain).unwrap());
    all.insert("tiny-moe-qk-clip".into(), sweep.problem(Variation::ClipLatent).unwrap());
    all
}

fn digest_on(device: &Device, problem: &Problem, product: ProductKernel) -> String {
    let settings = with(|settings: &mut Settings| settings.product = product);
    let result = RankRunner::local(device, TIME_LIMIT)
        .shuffled(0)
        .run(problem, &"single".parse().unwrap(), &settings)
        .unwrap()
        .remove(0);
    assert!(result.skipped.iter().all(Option::is_none));
    result.digest()
}

#[test]
fn the_oracle_gives_the_recorded_digests() {
    for (name, problem) in problems() {
        assert_eq!(reference::run(&problem, true).unwrap().digest(), recorded(&name), "{name}");
    }
}

fn the_backend_gives_the_recorded_digests(device: &Device) {
    for (name, problem) in problems() {
        assert_eq!(digest_on(device, &problem, ProductKernel::Auto), recorded(&name), "{name}");
    }
}

on_each_backend!(the_backend_gives_the_recorded_digests);

#[rstest::rstest]
#[ignore = "needs a GPU"]
fn every_cuda_product_kernel_equals_the_oracle(
    #[values("simple", "64x64", "64x128", "128x128", "128x192", "128x256")] product: ProductKernel,
) {
    for (_, problem) in problems().iter().filter(|(name, _)| name.starts_with("shapes")) {
        let result = run_with(
            &gpu(),
            problem,
            "single",
            &with(|settings: &mut Settings| settings.product = product),
        );
        assert_eq!(result.product_kernels.len(), 1);
        assert_says(&result.product_kernels[0], &[product.name()]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_cuda_kernels_for_other_cards_give_the_recorded_digests() {
    for (name, problem) in problems() {
        assert_eq!(digest_on(&gpu(), &problem, ProductKernel::Mma), recorded(&name), "{name}");
    }
}

/// Run it by name to print a new `tests/data/digests.json`, after adding a problem.
#[test]
#[ignore = "needs a GPU and ORTHOSTEP_DATA"]
fn record_on_hopper() {
    let mut all = problems();
    all.insert("smollm2".into(), crate::reference_data::smollm2());
    let digests: BTreeMap<_, _> =
        all.iter().map(|(name, problem)| (name, run(&gpu(), problem, "single").digest())).collect();
    println!("{:#}", json!({"device": gpu().to_string(), "digests": digests}));
}
