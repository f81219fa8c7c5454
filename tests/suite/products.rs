//! Every way of launching the Hopper kernels gives the simple kernel's bits, on awkward shapes.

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
