//! Small batches of different shapes that share their launches give the bits that they give alone.

use orthostep::lab::{Model, Problem};
use orthostep::*;

use crate::rules::{options_of, variants};
use crate::support::*;

on_each_backend!(mixed_shapes_equal_the_oracle);

/// More than one mix takes. They are wide, tall and square, some with ragged edges or padded rows, and
/// one is large enough to be stored folded.
const SHAPES: [(&str, &[usize]); 11] = [
    ("a", &[64, 147]),
    ("b", &[147, 64]),
    ("c", &[49, 49]),
    ("d", &[65, 530]),
    ("e", &[130, 130]),
    ("f", &[260, 270]),
    ("g", &[200, 72]),
    ("experts.a", &[4, 56, 64]),
    ("experts.b", &[2, 129, 80]),
    ("thin", &[8, 100]),
    ("norm", &[7]),
];

fn mixed_shapes_equal_the_oracle(device: &Device) {
    for flags in ["", "--normuon --hyperball"] {
        let problem = Problem::random(Model::of(&SHAPES), &options_of(flags), 2, 0);
        for layout in ["single", "fsdp2"] {
            problem.setup(&layout.parse().unwrap(), &Settings::default()).check(None).unwrap();
            run(device, &problem, layout);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_mixes_equal_the_oracle_under_every_rule_and_with_each_tile() {
    let wide: [(&str, &[usize]); 3] =
        [("experts.a", &[4, 384, 1536]), ("experts.b", &[4, 1536, 384]), ("c", &[700, 700])];
    let all = variants().into_iter().map(|flags| (&SHAPES[..], flags, "64x64"));
    for (shapes, flags, tile) in all.chain([(&wide[..], String::new(), "128x128")]) {
        let model = Model::of(shapes).with_type(DType::Bf16);
        let kernels = run(&gpu(), &Problem::random(model, &options_of(&flags), 2, 0), "single");
        assert_says(kernels.product_kernels.concat(), &[&format!("{tile} on mixed shapes")]);
    }
}
