//! Inputs that broke other distributed Muons, and ranks that fail or disagree.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use orthostep::lab::{Array, Model, Problem};
use orthostep::transport::Transport;
use orthostep::*;

use crate::support::*;

on_each_backend!(
    empty_shards_are_normal,
    fewer_or_more_matrices_than_ranks,
    rows_are_not_orthogonalised_alone,
    shards_of_whole_blocks_give_the_same_norm,
    fused_rows_are_separate_weights,
    a_nan_on_one_rank_skips_the_step_on_all,
    qk_clip_scales_only_the_head_that_is_over,
    qk_clip_finds_heads_in_a_fused_weight,
    qk_clip_takes_any_pairing_of_heads,
    optimizers_that_step_together_skip_together,
    a_gradient_on_one_rank_only_is_an_error_on_all,
    ranks_that_differ_at_the_start_are_told_how,
    ranks_that_differ_in_a_step_are_told_how,
    a_lost_or_stalled_rank_is_named,
);

fn empty_shards_are_normal(device: &Device) {
    for (rows, layout) in
        [(1, "fsdp2"), (5, "fsdp4"), (72, "fsdp16"), (0, "fsdp2"), (1, "zero16"), (3, "pp3_fsdp2")]
    {
        let problem = problem(&[("w", &[rows, 8]), ("bias", &[rows]), ("scalar", &[])]);
        assert_eq!(
            run(device, &problem, layout).digest(),
            run(device, &problem, "single").digest()
        );
    }
}

/// Such matrices are never put together before they are normalised.
fn shards_of_whole_blocks_give_the_same_norm(device: &Device) {
    let problem =
        problem(&[("a", &[256, 192]), ("b", &[256, 192]), ("c", &[256, 192]), ("d", &[255, 192])]);
    let every_rank = with(|it: &mut Settings| it.mode = Mode::AllGather);
    let offloaded =
        with(|it: &mut Settings| (it.offload, it.staging_bytes) = (Offload::All, Some(1 << 17)));
    for layout in ["fsdp2", "fsdp4", "hsdp2x2"] {
        run(device, &problem, layout);
    }
    run_with(device, &problem, "fsdp2", &every_rank);
    run_with(device, &problem, "fsdp2", &offloaded);
}

fn fewer_or_more_matrices_than_ranks(device: &Device) {
    let shapes = ["a", "b", "c", "d"].map(|name| (name, &[9, 12][..]));
    for (count, layout) in [(1, "fsdp3"), (4, "fsdp3"), (1, "dp3"), (4, "dp3")] {
        assert!(
            run(device, &problem(&shapes[..count]), layout)
                .tensors
                .values()
                .all(|state| state.steps == 2)
        );
    }
}

fn rows_are_not_orthogonalised_alone(device: &Device) {
    let problem = problem(&[("w", &[2, 2])]).map_gradients(|_, _, _| {
        Some(Array::from_values(DType::F32, &[2, 2], &[1.0, 0.0, 1.0, 1.0]))
    });
    let moved = run(device, &problem, "fsdp2").tensors["w"].weight.values()[1]
        - problem.weight(&problem.model.tensors[0]).unwrap().values()[1];
    // A lone row [1, 0] would leave its second element to decay alone.
    assert!(moved > 1e-4, "{moved}");
}

fn fused_rows_are_separate_weights(device: &Device) {
    let mut fused = Problem::random(Model::of(&[("qkv", &[12, 8])]), &Options::default(), 1, 0);
    fused.model.tensors[0].route = Route::FusedMatrix(vec![4, 4, 2, 2]);
    let entry = &fused.model.tensors[0];
    let (weight, gradient) =
        (fused.weight(entry).unwrap(), fused.gradient(0, entry).unwrap().unwrap());

    let separately = [0..4, 4..8, 8..10, 10..12].map(|rows| {
        let [weight, gradient] = [&weight, &gradient].map(|whole| {
            whole.block(&Block::Box(vec![rows.clone(), 0..8])).upload(device).unwrap()
        });
        let outcome =
            optimizer(device, vec![Parameter::new("w", &weight)]).unwrap().step(&[Some(&gradient)]);
        assert_eq!(outcome, Ok(Outcome::Stepped));
        weight.to_bytes().unwrap()
    });
    for layout in ["single", "fsdp4", "zero5"] {
        assert_eq!(run(device, &fused, layout).tensors["qkv"].weight.bytes, separately.concat());
    }
}

fn a_nan_on_one_rank_skips_the_step_on_all(device: &Device) {
    let model =
        Model::of(&[("layers.0.w", &[8, 8]), ("layers.0.bias", &[8]), ("layers.1.w", &[8, 8])]);
    let three = Problem::random(model, &Options::default(), 3, 0);
    let without =
        run(device, &three.clone().map_gradients(|step, _, g| (step != 1).then_some(g)), "single");
    for (layout, bad) in
        [("fsdp4", f32::NAN), ("pp2_fsdp2", f32::INFINITY), ("pp2_single", f32::NAN)]
    {
        let spoiled = three.clone().map_gradients(move |step, entry, g| {
            Some(mapped(&g, |index, g| {
                if (step, entry.name.as_str(), index) == (1, "layers.1.w", 63) { bad } else { g }
            }))
        });
        let result = run(device, &spoiled, layout);
        assert_eq!(result.skipped, [None, Some("layers.1.w".into()), None]);
        assert_eq!(result.tensors, without.tensors);
    }
}

fn qk_clip_scales_only_the_head_that_is_over(device: &Device) {
    let mut model = Model::of(&[("wq", &[6, 8]), ("wk", &[6, 8])]);
    model.tensors.iter_mut().for_each(|entry| entry.dtype = DType::Bf16);
    let unclipped =
        Problem::random(model, &with(|options: &mut Options| options.master_weights = true), 1, 0);
    let mut clipped = unclipped.clone();
    let heads = Heads::Grouped { query_heads: 2, key_heads: 2, rows: 3 };
    clipped.clip =
        Some(QkClip::new(vec![Attention { query: "wq".into(), key: "wk".into(), heads }]));
    clipped.steps[0].logits = Some(vec![vec![-1.0, 200.0]]);

    let before = run(device, &unclipped, "single");
    for layout in ["fsdp2", "fsdp3", "zero5"] {
        for (name, after) in run(device, &clipped, layout).tensors {
            let scale = |index, w| if index < 24 { w } else { w * 0.5f32.sqrt() };
            let master = mapped(before.tensors[&name].master().unwrap(), scale);
            assert_eq!(after.weight, Array::from_values(DType::Bf16, &[6, 8], &master.values()));
            assert_eq!(
                (after.master().cloned(), &after.buffers["momentum"]),
                (Some(master), &before.tensors[&name].buffers["momentum"])
            );
        }
    }
    clipped.steps[0].logits = Some(vec![vec![f32::INFINITY, 1.0]]);
    assert_eq!(run(device, &clipped, "fsdp2").skipped, [Some("wq".into())]);
}

fn qk_clip_finds_heads_in_a_fused_weight(device: &Device) {
    let mut problem = problem(&[("qkv", &[16, 10])]);
    let (key, heads) = (
        Rows { tensor: "qkv".into(), first_row: 8 },
        Heads::Grouped { query_heads: 4, key_heads: 2, rows: 2 },
    );
    problem.clip = Some(QkClip::new(vec![Attention { query: "qkv".into(), key, heads }]));
    // Only the second step is given logits.
    problem.steps[1].logits = Some(vec![vec![150.0, 400.0, 3.0, 100.0]]);
    run(device, &problem, "fsdp3_tp2");
}

fn qk_clip_takes_any_pairing_of_heads(device: &Device) {
    let clipped = |heads| {
        let mut problem = problem(&[("wq", &[8, 10]), ("wk", &[4, 10])]);
        let layer = Attention { query: "wq".into(), key: "wk".into(), heads };
        problem.clip = Some(QkClip::new(vec![layer]));
        problem.steps[1].logits = Some(vec![vec![150.0, 400.0, 3.0, 120.0]]);
        run(device, &problem, "fsdp3").digest()
    };
    let listed = |query: &[usize], key: &[usize]| {
        clipped(Heads::Listed { query: query.into(), key: key.into(), rows: 2 })
    };
    let grouped = clipped(Heads::Grouped { query_heads: 4, key_heads: 2, rows: 2 });
    assert_eq!(listed(&[0, 1, 2, 3], &[0, 0, 1, 1]), grouped);
    assert_ne!(listed(&[3, 0, 0, 1], &[1, 0, 1]), grouped);
}

/// Two weights of 6 by 4, with two rows of each on every rank.
fn sharded(device: &Device, names: [&str; 2]) -> (Vec<Parameter>, Tensor) {
    let sharding = Sharding::new(&[3], &[Placement::Shard(0)]).unwrap();
    let block = || noise(&[2, 4], 1).upload(device).unwrap();
    (
        names.map(|name| Parameter::new(name, &block()).sharded(&[6, 4], sharding.clone())).into(),
        block(),
    )
}

fn join(device: &Device, transport: Arc<dyn Transport>) -> (Optimizer, Tensor) {
    let (parameters, gradient) = sharded(device, ["up", "down"]);
    (
        Optimizer::builder(device)
            .transport(transport)
            .group(Group::new(Options::default(), parameters))
            .build()
            .unwrap(),
        gradient,
    )
}

fn optimizers_that_step_together_skip_together(device: &Device) {
    on_ranks(3, device, TIME_LIMIT, |rank, device, transport| {
        let (mut shared, good) = join(device, transport);
        let weight = noise(&[2, 4], 2).upload(device).unwrap();
        let mut own = optimizer(device, vec![Parameter::new("own", &weight)]).unwrap();
        let bad = mapped(&noise(&[2, 4], 3), |_, _| f32::NAN).upload(device).unwrap();
        let misshapen = noise(&[4, 2], 4).upload(device).unwrap();
        let mut step = |on_rank_one: &Tensor| {
            let gradient = [Some(if rank == 1 { on_rank_one } else { &good })];
            let outcome = Optimizer::step_together(&mut [
                (&mut shared, &[Some(&good); 2], None),
                (&mut own, &gradient, None),
            ]);
            (outcome, [shared.state("up"), own.state("own")].map(|state| state.unwrap().steps))
        };
        assert_eq!(step(&bad), (Ok(Outcome::Skipped { tensor: "own".into() }), [0, 0]));
        assert_refused(step(&misshapen).0, &["tensor own"]);
        assert_eq!(step(&good), (Ok(Outcome::Stepped), [1, 1]));
    });
}

fn a_gradient_on_one_rank_only_is_an_error_on_all(device: &Device) {
    on_ranks(3, device, TIME_LIMIT, |rank, device, transport| {
        let (mut optimizer, gradient) = join(device, transport);
        let result = optimizer.step(&[Some(&gradient), Some(&gradient).filter(|_| rank == 2)]);
        assert_refused(
            result,
            &["rank 0 has no gradient for down", "rank 2 has a gradient for down"],
        );
        assert_eq!(optimizer.state("up").unwrap().momentum.to_f32().unwrap(), [0.0; 8]);
        assert_eq!(optimizer.step(&[Some(&gradient), None]), Ok(Outcome::Stepped));
        assert_eq!(["up", "down"].map(|name| optimizer.state(name).unwrap().steps), [1, 0]);
    });
}

fn ranks_that_differ_at_the_start_are_told_how(device: &Device) {
    type Change = fn(&Device, &mut Group, &mut Settings);
    let changes: [(Change, &[&str]); 5] = [
        (
            |device, group, _| group.parameters = sharded(device, ["up", "other"]).0,
            &["rank 0 has tensor down", "rank 1 has tensor other"],
        ),
        (
            |_, group, _| group.parameters.truncate(1),
            &["tensor down", "rank 1 has no more tensors"],
        ),
        (|_, group, _| group.options.iteration.steps = 4, &["steps: 5", "steps: 4", "group 0"]),
        (|_, _, settings| settings.chunk_size = Some(1), &["chunk_size", "rank 1"]),
        (
            |_, group, _| {
                group.parameters[0] =
                    group.parameters[0].clone().sharded(&[6, 4], Sharding::replicated(3).unwrap())
            },
            &["tensor up", "rank 1's block"],
        ),
    ];
    for (change, words) in changes {
        on_ranks(3, device, TIME_LIMIT, |rank, device, transport| {
            let (mut group, mut settings) = (
                Group::new(Options::default(), sharded(device, ["up", "down"]).0),
                Settings::default(),
            );
            if rank == 1 {
                change(device, &mut group, &mut settings);
            }
            assert_refused(
                Optimizer::builder(device)
                    .transport(transport)
                    .group(group)
                    .settings(settings)
                    .build(),
                words,
            );
        });
    }
}

fn ranks_that_differ_in_a_step_are_told_how(device: &Device) {
    on_ranks(3, device, TIME_LIMIT, |rank, device, transport| {
        let (mut optimizer, gradient) = join(device, transport);
        let wrong = Tensor::zeros(device, DType::F32, &[3, 4]).unwrap();
        assert_refused(
            optimizer.step(&[Some(if rank == 1 { &wrong } else { &gradient }), None]),
            &["tensor up", "[3, 4]"],
        );
        optimizer
            .set_options(
                0,
                with(|options: &mut Options| options.lr = if rank == 2 { 0.5 } else { 0.25 }),
            )
            .unwrap();
        assert_refused(
            optimizer.step(&[Some(&gradient), None]),
            &["rank 0 has 'lr: 0.25'", "rank 2 has 'lr: 0.5'"],
        );
    });
}

fn a_lost_or_stalled_rank_is_named(device: &Device) {
    // Kernels compile here, so that the short limit below is not spent on it.
    on_ranks(3, device, TIME_LIMIT, |_, device, transport| drop(join(device, transport)));
    for (stalls, words) in [(false, "rank 1 has exited"), (true, "rank 1 has stalled")] {
        let others_have_failed = Barrier::new(3);
        let results = on_ranks(3, device, Duration::from_secs(3), |rank, device, transport| {
            let (mut optimizer, gradient) = join(device, transport);
            let result = (rank != 1).then(|| optimizer.step(&[Some(&gradient), None]));
            if stalls {
                others_have_failed.wait();
            }
            result
        });
        results.into_iter().flatten().for_each(|result| assert_refused(result, &[words]));
    }
}
