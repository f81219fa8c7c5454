//! Every way of launching the tuned kernels gives the simple kernel's bits, on awkward shapes.

use orthostep::lab::Array;
use orthostep::*;
use rstest::rstest;
use serde_json::{Value, json};

use crate::support::*;

/// Runs twice with this choice, and returns the kernels' names.
fn assert_equal(choice: &Value, shape: [usize; 3], iteration: &Iteration) -> Vec<String> {
    let (device, table) = (gpu(), tempfile::NamedTempFile::new().unwrap());
    let entries = json!([{"shape": shape, "choice": choice}]);
    std::fs::write(
        &table,
        json!({"format": "orthostep-tuning", "version": 1, "entries": entries}).to_string(),
    )
    .unwrap();
    let input = Array::noise(DType::Bf16, &shape, 0, 1.0).upload(&device).unwrap();
    let [(found, kernels), (expected, _)] = [
        with(|settings: &mut Settings| settings.tuning = Some(table.path().into())),
        with(|settings: &mut Settings| settings.product = ProductKernel::Simple),
    ]
    .map(|settings| {
        let output = Tensor::zeros(&device, iteration.operand, &shape).unwrap();
        let mut orthogonalizer = Orthogonalizer::new(&device, iteration.clone(), settings).unwrap();
        (0..2).for_each(|_| orthogonalizer.run(&input, &output).unwrap());
        (output.to_bytes().unwrap(), orthogonalizer.product_kernels())
    });
    assert!(found == expected, "{choice}, {shape:?}, {iteration:?}");
    kernels
}

/// The last overflows, so it has infinities and NaNs.
fn iterations() -> [Iteration; 4] {
    [
        with(|iteration: &mut Iteration| iteration.method = Method::Gram),
        with(|iteration: &mut Iteration| iteration.method = Method::Standard),
        with(|iteration: &mut Iteration| (iteration.method, iteration.steps) = (Method::Gram, 8)),
        with(|iteration: &mut Iteration| {
            (iteration.coefficients, iteration.steps) = ("300,-9,9".parse().unwrap(), 2);
        }),
    ]
}

#[rstest]
#[ignore = "needs a GPU"]
fn cuda_chains_equal_the_simple_kernel(
    #[values("64x64", "64x128", "128x128", "128x192", "128x256")] kernel: &str,
    #[values(1, 2)] cluster: usize,
) {
    // One block must never wait for a tile that only it could take.
    for (window, blocks) in [(0, None), (1, Some(cluster)), (3, None)] {
        let choice = json!({"kernel": kernel, "cluster": cluster, "window": window, "blocks": blocks, "band_rows": 300});
        for shape in [[7, 9, 20], [4, 600, 1001], [7, 777, 321]] {
            iterations().iter().for_each(|iteration| {
                assert_says(&assert_equal(&choice, shape, iteration)[0], &[kernel])
            });
        }
    }
    // Long and narrow, so that a ticket stands for a strip of tiles.
    for (window, shape) in [(0, [3, 136, 9001]), (2, [5, 136, 9001]), (2, [5, 9001, 72])] {
        let choice = json!({"kernel": kernel, "cluster": cluster, "window": window});
        iterations()[..2]
            .iter()
            .for_each(|iteration| drop(assert_equal(&choice, shape, iteration)));
    }
    // More products than one launch takes.
    let long = with(|iteration: &mut Iteration| iteration.steps = 30);
    assert_equal(&json!({"kernel": kernel, "cluster": cluster, "window": 2}), [5, 300, 400], &long);
}

#[rstest]
#[ignore = "needs a GPU"]
fn cuda_resident_equals_the_simple_kernel(
    #[values(1, 24, 64, 65, 128)] short: usize,
    #[values(false, true)] tall: bool,
) {
    for (batch, long) in [(1, 128), (3, 1001), (900, 200), (140, 1536)] {
        let shape = if tall { [batch, long, short] } else { [batch, short, long] };
        for iteration in iterations() {
            assert_eq!(
                assert_equal(&json!({"kernel": "resident"}), shape, &iteration),
                ["wgmma resident"]
            );
        }
    }
}

/// With the depths and stages that other cards' shared memory gives.
#[rstest]
#[case(128, 64, 3)]
#[case(128, 32, 4)]
#[case(128, 32, 3)]
#[case(64, 64, 4)]
#[case(64, 64, 3)]
#[case(64, 32, 4)]
#[case(32, 128, 4)]
#[case(32, 128, 3)]
#[ignore = "needs a GPU"]
fn cuda_mma_equals_the_simple_kernel(
    #[case] tile: usize,
    #[case] depth: usize,
    #[case] stages: usize,
) {
    let name = format!("mma.sync {tile}x{tile}x{depth}");
    for (window, blocks, shape) in
        [(0, None, [4, 600, 1001]), (1, Some(1), [7, 9, 20]), (3, None, [7, 777, 321])]
    {
        let choice = json!({"kernel": "mma", "tile": tile, "depth": depth, "stages": stages, "window": window, "blocks": blocks, "band_rows": 300});
        for iteration in iterations() {
            assert_eq!(assert_equal(&choice, shape, &iteration), [&*name]);
        }
    }
    let long =
        with(|iteration: &mut Iteration| (iteration.steps, iteration.operand) = (30, DType::Bf16));
    assert_equal(
        &json!({"kernel": "mma", "tile": tile, "depth": depth, "stages": stages}),
        [5, 300, 400],
        &long,
    );
}

#[rstest]
#[ignore = "needs a GPU"]
fn cuda_thin_equals_the_simple_kernel(
    #[values(1, 16, 27, 40, 64)] short: usize,
    #[values(false, true)] tall: bool,
) {
    // X stays in the ring in the first two, and streams in the others. Small cards have two stages.
    for (batch, long, stages) in
        [(1, 128, None), (300, 200, None), (3, 1001, Some(2)), (140, 4400, None)]
    {
        let shape = if tall { [batch, long, short] } else { [batch, short, long] };
        let choice = json!({"kernel": "thin", "stages": stages, "blocks": 200});
        let bf16 = with(|iteration: &mut Iteration| iteration.operand = DType::Bf16);
        for iteration in iterations().into_iter().chain((batch == 1).then_some(bf16)) {
            assert_eq!(assert_equal(&choice, shape, &iteration), ["mma.sync thin"]);
        }
    }
}
