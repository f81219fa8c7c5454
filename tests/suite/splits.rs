//! A weight that is stored transposed or is cut equals its pieces as separate weights.

use ndarray::{Array2, ArrayD, ArrayView2, Axis, s};
use orthostep::lab::{Array, Entry, Model, Problem};
use orthostep::*;

use crate::command::Folder;
use crate::support::*;

on_each_backend!(each_split_equals_separate_weights, splits_hold_in_every_way_of_running);

type Cut = fn(ArrayView2<f32>) -> Vec<Array2<f32>>;

fn chunks(matrix: ArrayView2<f32>, axis: usize, size: usize) -> Vec<Array2<f32>> {
    matrix.axis_chunks_iter(Axis(axis), size).map(|piece| piece.to_owned()).collect()
}

/// Each cut is written out for one stored matrix, and gives pieces as (outputs, inputs).
const SPLITS: [(&str, &[usize], Cut); 8] = [
    ("matrix:transposed", &[72, 72], |m| vec![m.t().to_owned()]),
    ("matrix:transposed:70,70,70", &[70, 210], |m| chunks(m.t(), 0, 70)),
    ("matrix:transposed:100,30", &[20, 130], |m| chunks(m.t(), 0, 100)),
    ("matrix:blocks=16", &[64, 90], |m| chunks(m, 0, 16)),
    ("matrix:columns:blocks=12", &[50, 48], |m| chunks(m, 1, 12)),
    ("matrix:transposed:columns:40,7", &[47, 30], |m| chunks(m.t(), 1, 40)),
    ("matrix:interleaved=1,1", &[66, 20], |m| {
        [0, 1].map(|i| m.slice(s![i..;2, ..]).to_owned()).into()
    }),
    ("stack:transposed:interleaved=1,1", &[3, 24, 140], |m| {
        [0, 1].map(|first| m.t().slice(s![first..;2, ..]).to_owned()).into()
    }),
];

fn pieces(whole: &Array, cut: Cut) -> Vec<Array> {
    let [.., rows, columns] = whole.shape[..] else { panic!("not a matrix") };
    let values = whole.values();
    let stored =
        values.chunks(rows * columns).map(|it| ArrayView2::from_shape((rows, columns), it));
    let all = stored.flat_map(|matrix| cut(matrix.unwrap()));
    all.map(|piece| Array::from_ndarray(DType::F32, &ArrayD::from(piece.into_dyn()))).collect()
}

fn problem(options: &Options, dtype: DType) -> Problem {
    let entry = |(index, (route, shape, _)): (usize, &(&str, &[usize], Cut))| {
        // Tensor parallelism cuts the columns of a `wo`, and the rows of the others.
        let name = format!("layers.{index}.{}", if index % 2 == 0 { "wo" } else { "wq" });
        Entry { route: route.parse().unwrap(), dtype, ..Entry::new(name, shape) }
    };
    Problem::random(
        Model { tensors: SPLITS.iter().enumerate().map(entry).collect() },
        options,
        2,
        0,
    )
}

fn each_split_equals_separate_weights(device: &Device) {
    // This scale tells a piece from its transpose.
    let options = with(|options: &mut Options| options.scale = Scale::Ratio);
    let problem = problem(&options, DType::F32);
    let results = ["single", "fsdp3", "fsdp2_tp2"].map(|layout| run(device, &problem, layout));
    for (entry, (route, _, cut)) in problem.model.tensors.iter().zip(SPLITS) {
        let upload = |whole: Array| {
            Vec::from_iter(pieces(&whole, cut).iter().map(|it| it.upload(device).unwrap()))
        };
        let weights = upload(problem.weight(entry).unwrap());
        let separate = weights.iter().enumerate().map(|(i, it)| Parameter::new(format!("{i}"), it));
        let group =
            Group::new(options.clone(), separate.map(|it| it.route(Route::Matrix)).collect());
        let mut optimizer = Optimizer::builder(device).group(group).build().unwrap();
        for step in 0..2 {
            let gradients = upload(problem.gradient(step, entry).unwrap().unwrap());
            let gradients: Vec<_> = gradients.iter().map(Some).collect();
            assert_eq!(optimizer.step(&gradients), Ok(Outcome::Stepped));
        }
        let expected: Vec<_> = weights.iter().map(|it| it.to_bytes().unwrap()).collect();
        for result in &results {
            let found = pieces(&result.tensors[&entry.name].weight, cut);
            assert!(found.iter().map(|piece| &piece.bytes).eq(&expected), "{route}");
        }
    }
}

fn splits_hold_in_every_way_of_running(device: &Device) {
    let options = with(|it: &mut Options| (it.scale, it.master_weights) = (Scale::Ratio, true));
    let problem = problem(&options, DType::Bf16);
    for (layout, mode, offload, workspace_bytes) in [
        ("zero3", Mode::Pipeline, Offload::All, 1 << 30),
        ("hsdp2x2_tp2", Mode::PerReplica, Offload::State, 1),
        ("dp3", Mode::Pipeline, Offload::None, 200_000),
        ("fsdp4_ep2", Mode::AllGather, Offload::All, 1 << 30),
    ] {
        let mut settings = Settings::default();
        (settings.mode, settings.offload, settings.workspace_bytes) =
            (mode, offload, workspace_bytes);
        run_with(device, &problem, layout, &settings);
        problem.setup(&layout.parse().unwrap(), &settings).check(None).unwrap();
    }
}

#[test]
fn the_command_takes_splits_and_resumes_with_them() {
    let folder = Folder::new();
    let digest = |flags: &str| {
        folder.run(&format!("step --json --model tiny-moe {flags}")).records()[0]["digest"].clone()
    };
    let routes = "--route wq=matrix:blocks=8 --route wo=matrix:transposed:interleaved=1,3";
    let expected = digest(&format!("{routes} --backend oracle"));
    assert_ne!(expected, digest("--backend oracle"));
    digest(&format!("{routes} --backend cpu --steps 2 --layout fsdp3 --save saved"));
    assert_eq!(digest("--backend cpu --steps 1 --resume saved"), expected);
}

#[test]
fn a_split_that_does_not_fit_is_refused() {
    let folder = Folder::new();
    std::fs::write(folder.path("model.json"), r#"{"w": [8192, 6144]}"#).unwrap();
    for (route, words) in [
        ("matrix:blocks=1000", "8192 rows are not whole blocks of 1000"),
        ("matrix:transposed:4096,4096", "do not add up to its 6144 rows"),
        ("matrix:columns:interleaved=1,2 --scale ratio", "over 2^20 separate runs"),
    ] {
        let finished = folder.run(&format!("plan --model model.json --route w={route}"));
        assert_says(finished.stderr, &["tensor w", words]);
        assert_eq!(finished.status, Some(2));
    }
}
