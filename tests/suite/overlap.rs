//! Passes that run beside another batch's products give the bits that they give alone.

use orthostep::lab::{Array, Model, Problem};
use orthostep::*;
use rstest::rstest;
use serde_json::json;

use crate::support::*;

on_each_backend!(overlapped_batches_equal_the_oracle);

/// Three classes: the standard method's, which ends in the other buffer of X, and two of Gram's. Their
/// blocks of 4096 are 9 and 15, so a last ticket is part-filled.
const STACKS: [(&str, &[usize]); 3] =
    [("experts.a", &[4, 192, 192]), ("experts.b", &[4, 192, 320]), ("experts.c", &[4, 320, 192])];

fn overlapped_batches_equal_the_oracle(device: &Device) {
    let shapes = [&STACKS[..], &[("shared", &[40, 24]), ("norm", &[7])]].concat();
    let settings = &chosen("128x256");
    for layout in ["single", "fsdp2_ep2"] {
        run_with(device, &problem(&shapes), layout, settings);
    }
    let (model, options) = (Model::of(&STACKS), crate::rules::options_of("--normuon --hyperball"));
    let (problem, layout) = (Problem::random(model, &options, 1, 0), "single".parse().unwrap());
    problem.setup(&layout, settings).check(None).unwrap();
    run_with(device, &problem, "single", settings);
}

/// By default, batches as small as these would be mixed instead.
fn chosen(kernel: &str) -> Settings {
    with(|it: &mut Settings| it.product = kernel.parse().unwrap())
}

/// Chains the products of every stack with this choice.
fn table(choice: &serde_json::Value) -> tempfile::NamedTempFile {
    let entries = STACKS.map(|(_, shape)| json!({"shape": shape, "choice": choice}));
    let (file, table) = (
        tempfile::NamedTempFile::new().unwrap(),
        json!({"format": "orthostep-tuning", "version": 1, "entries": entries}),
    );
    std::fs::write(&file, table.to_string()).unwrap();
    file
}

#[rstest]
#[case("128x256", 1, None)]
#[case("128x256", 2, None)]
// One block must never wait for a ticket that only it could take.
#[case("128x128", 1, Some(1))]
#[ignore = "needs a GPU"]
fn cuda_passes_equal_the_oracle_for_every_type(
    #[case] kernel: &str,
    #[case] cluster: usize,
    #[case] blocks: Option<usize>,
) {
    use DType::{Bf16, F32};
    let table =
        table(&json!({"kernel": kernel, "cluster": cluster, "window": 2, "blocks": blocks}));
    let mut settings = chosen(kernel);
    (settings.tuning, settings.guard) = (Some(table.path().into()), false);
    for (weights, masters, momentum, nesterov) in [
        (F32, false, F32, true),
        (F32, false, Bf16, false),
        (Bf16, true, F32, true),
        (Bf16, false, Bf16, true),
    ] {
        let options = with(|it: &mut Options| {
            (it.master_weights, it.momentum_type, it.nesterov) = (masters, momentum, nesterov);
            (it.lr, it.weight_decay) = (0.05, 0.1);
        });
        let problem = Problem::random(Model::of(&STACKS).with_type(weights), &options, 2, 0);
        // A matrix of zeros, one that is huge, and one with a NaN.
        let problem = problem.map_gradients(|_, entry, g| {
            let len = entry.elements() / 4;
            Some(mapped(&g, |i, g| {
                [0.0, g * 1e25, if i == 2 * len { f32::NAN } else { g }, g][i / len]
            }))
        });
        assert_says(
            format!("{:?}", run_with(&gpu(), &problem, "single", &settings).product_kernels),
            &[kernel, "with passes"],
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_passes_equal_the_oracle_under_every_rule() {
    let table = table(&json!({"kernel": "128x256", "window": 2}));
    let mut settings = chosen("128x256");
    (settings.tuning, settings.guard) = (Some(table.path().into()), false);
    for flags in crate::rules::variants() {
        for (weights, layout) in [(DType::Bf16, "single"), (DType::F32, "fsdp2_ep2")] {
            let (model, options) = (Model::of(&STACKS), crate::rules::options_of(&flags));
            // The first matrix of each stack gets a NaN, unless that would spoil the norm of all.
            let first = if options.max_grad_norm.is_some() { 0.0 } else { -f32::NAN };
            let problem = Problem::random(model.with_type(weights), &options, 2, 0).map_gradients(
                move |_, _, g| Some(mapped(&g, |i, g| if i == 0 { first } else { g })),
            );
            let kernels = run_with(&gpu(), &problem, layout, &settings).product_kernels;
            assert!(layout != "single" || kernels.concat().contains("with passes"), "{flags}");
        }
    }
}

/// Two steps with master copies, between which the weights are written. `gradient` makes each gradient
/// from a buffer that is larger. Returns the weights' bytes and the last step's kernels.
fn written_between_steps(
    fused: bool,
    gradient: impl Fn(&Tensor, &[usize]) -> Tensor,
) -> (Vec<Vec<u8>>, String) {
    let (device, table) = (gpu(), table(&json!({"kernel": "128x256", "window": 2})));
    let noise = |dtype, shape: &[usize], seed| {
        Array::noise(dtype, shape, seed, 1.0).upload(&device).unwrap()
    };
    let weights = STACKS.map(|(_, shape)| noise(DType::Bf16, shape, 1));
    let gradients = STACKS.map(|(_, shape)| gradient(&noise(DType::F32, &[1 << 18], 2), shape));
    let parameters = STACKS.iter().zip(&weights).map(|((name, _), it)| Parameter::new(*name, it));
    let options = with(|it: &mut Options| (it.master_weights, it.lr) = (true, 0.1));
    let mut settings = chosen("128x256");
    (settings.tuning, settings.follow_weights, settings.fused) =
        (Some(table.path().into()), true, fused);
    let mut optimizer = Optimizer::builder(&device)
        .group(Group::new(options, parameters.collect()))
        .settings(settings)
        .build()
        .unwrap();
    for _ in 0..2 {
        assert_eq!(optimizer.step(&gradients.each_ref().map(Some)), Ok(Outcome::Stepped));
        for weight in &weights {
            let mut bytes = weight.to_bytes().unwrap();
            bytes.iter_mut().step_by(14).for_each(|low_bits| *low_bits ^= 3);
            weight.write_bytes(&bytes).unwrap();
        }
    }
    (
        weights.iter().map(|it| it.to_bytes().unwrap()).collect(),
        optimizer.product_kernels().join(", "),
    )
}

#[rstest]
#[case::regular(0, false, true)]
#[case::misaligned(1, false, false)]
#[case::transposed(0, true, false)]
#[ignore = "needs a GPU"]
fn cuda_passes_follow_weights_and_take_only_regular_gradients(
    #[case] offset: usize,
    #[case] transposed: bool,
    #[case] has_passes: bool,
) {
    let gradient = |buffer: &Tensor, shape: &[usize]| {
        let strides = [shape[1] * shape[2], 1, shape[1]];
        Tensor::view(buffer.memory(), DType::F32, offset, shape, transposed.then_some(&strides))
            .unwrap()
    };
    let [(expected, unfused), (found, fused)] =
        [false, true].map(|fused| written_between_steps(fused, gradient));
    assert!(found == expected);
    assert_eq!([unfused, fused].map(|it| it.contains("with passes")), [false, has_passes]);
}
