//! Inputs that broke other Muon implementations, on one rank.

use ndarray::{Array2, ArrayView2};
use orthostep::lab::{Array, Model, Problem, reference};
use orthostep::*;

use crate::support::*;

on_each_backend!(
    a_matrix_is_the_same_alone_and_in_any_batch,
    a_convolution_is_its_matrix,
    each_expert_is_a_matrix_of_its_own,
    strided_and_offset_views_equal_contiguous_ones,
    one_buffer_under_two_names_is_updated_once,
    a_zero_gradient_only_decays,
    a_power_of_two_changes_no_update,
    the_iteration_alters_neither_momentum_nor_gradient,
    low_rank_input_stays_bounded,
    each_step_and_group_uses_its_own_options,
    a_tensor_without_a_gradient_is_left_alone,
    the_guard_holds_each_route_to_its_limit,
    without_the_guard_nans_have_the_same_bits,
    the_orthogonalizer_equals_the_oracle_for_any_output,
);

fn a_matrix_is_the_same_alone_and_in_any_batch(device: &Device) {
    let names: Vec<String> = (0..33).map(|index| format!("w{index}")).collect();
    let first_of = |count: usize, workspace_bytes: usize| {
        let shapes: Vec<(&str, &[usize])> =
            names[..count].iter().map(|name| (name.as_str(), &[20, 52][..])).collect();
        let settings = with(|settings: &mut Settings| settings.workspace_bytes = workspace_bytes);
        run_with(device, &problem(&shapes), "single", &settings).tensors.remove("w0")
    };
    for (count, workspace_bytes) in [(2, 1 << 30), (33, 1 << 30), (33, 50_000), (3, 0)] {
        assert_eq!(first_of(count, workspace_bytes), first_of(1, 1 << 30));
    }
}

fn a_convolution_is_its_matrix(device: &Device) {
    let [conv, matrix] =
        [&[32, 1, 3, 3][..], &[32, 9]].map(|shape| step_alone(device, "w", &noise(shape, 1)));
    assert_eq!(conv, matrix);
}

fn each_expert_is_a_matrix_of_its_own(device: &Device) {
    for shape in [&[2, 4, 8][..], &[2, 2, 4, 8]] {
        let gradient = mapped(&noise(shape, 1), |index, g| if index < 32 { 1000.0 * g } else { g });
        let alone =
            |expert| step_alone(device, "w", &Array::from_values(DType::F32, &[4, 8], expert));
        assert_eq!(
            step_alone(device, "experts.w", &gradient),
            gradient.values().chunks(32).flat_map(alone).collect::<Vec<_>>()
        );
    }
}

fn strided_and_offset_views_equal_contiguous_ones(device: &Device) {
    let views: [(&str, &[usize], usize, &[usize]); 5] = [
        ("transposed", &[40, 130], 0, &[1, 40]),
        ("channels_last", &[8, 4, 3, 3], 0, &[36, 1, 12, 4]),
        ("one_in", &[64, 128], 1, &[128, 1]),
        ("padded_rows", &[16, 24], 3, &[50, 1]),
        ("every_other", &[4200], 1, &[2]),
    ];
    for ((name, shape, offset, strides), dtype) in
        views.into_iter().flat_map(|view| [(view, DType::F32), (view, DType::Bf16)])
    {
        let buffers =
            [1, 2].map(|seed| Array::noise(dtype, &[9000], seed, 1.0).upload(device).unwrap());
        let strided = buffers.each_ref().map(|buffer| {
            Tensor::view(buffer.memory(), dtype, offset, shape, Some(strides)).unwrap()
        });
        let contiguous =
            strided.each_ref().map(|view| Array::download(view).unwrap().upload(device).unwrap());
        let before = buffers[0].to_f32().unwrap();
        let [from_strided, from_contiguous] = [&strided, &contiguous].map(|[weight, gradient]| {
            let options =
                with(|options: &mut Options| (options.master_weights, options.lr) = (true, 0.1));
            let mut optimizer = Optimizer::builder(device)
                .group(Group::new(options, vec![Parameter::new(name, weight)]))
                .build()
                .unwrap();
            assert_eq!(optimizer.step(&[Some(gradient)]), Ok(Outcome::Stepped));
            [weight, &optimizer.state(name).unwrap().momentum]
                .map(|tensor| tensor.to_bytes().unwrap())
        });
        assert!(from_strided == from_contiguous, "{name} {dtype}");
        let changed =
            before.iter().zip(buffers[0].to_f32().unwrap()).filter(|(a, b)| **a != *b).count();
        assert!(
            (1..=shape.iter().product()).contains(&changed),
            "{name}: what lies between the elements changed"
        );
    }
}

fn one_buffer_under_two_names_is_updated_once(device: &Device) {
    let (weight, values) =
        (Tensor::zeros(device, DType::F32, &[6, 10]).unwrap(), noise(&[6, 10], 1));
    let tied = |names: [&str; 2]| {
        optimizer(device, names.map(|name| Parameter::new(name, &weight)).into())
    };
    let [gradient, copy] = [(); 2].map(|()| values.upload(device).unwrap());
    let mut optimizer = tied(["encoder.w", "decoder.w"]).unwrap();
    assert_refused(
        optimizer.step(&[Some(&gradient), Some(&copy)]),
        &["decoder.w", "encoder.w", "another gradient"],
    );
    assert_eq!(optimizer.step(&[Some(&gradient), Some(&gradient)]), Ok(Outcome::Stepped));
    assert_eq!(weight.to_bytes().unwrap(), step_alone(device, "w", &values));
    let [first, second] = ["encoder.w", "decoder.w"].map(|name| optimizer.state(name).unwrap());
    assert_eq!((first.momentum.address(), first.steps), (second.momentum.address(), 1));
    assert_refused(
        tied(["embed_tokens.weight", "layers.0.head.weight"]),
        &["head.weight", "embed_tokens.weight", "one route"],
    );
}

fn a_zero_gradient_only_decays(device: &Device) {
    for eps in [1e-15, 0.0] {
        let options = with(|options: &mut Options| options.iteration.eps = eps);
        let model = Model::of(&[("w", &[8, 8]), ("experts.w", &[3, 8, 8]), ("bias", &[64])]);
        let idle = Problem::random(model, &options, 1, 0)
            .map_gradients(|_, _, g| Some(mapped(&g, |index, g| if index < 64 { 0.0 } else { g })));
        let result = run(device, &idle, "single");
        for entry in &idle.model.tensors {
            let (state, decayed) = (
                &result.tensors[&entry.name],
                mapped(&idle.weight(entry).unwrap(), |_, w| w * 0.9999),
            );
            assert_eq!(state.weight.values()[..64], decayed.values()[..64]);
            assert_eq!(state.buffers["momentum"].values()[..64], [0.0; 64]);
        }
    }
}

fn a_power_of_two_changes_no_update(device: &Device) {
    let gradient = noise(&[24, 40], 1);
    for exponent in [-30, 17, 70] {
        let scaled = mapped(&gradient, |_, g| g * 2f32.powi(exponent));
        assert_eq!(
            step_alone(device, "w", &scaled),
            step_alone(device, "w", &gradient),
            "2^{exponent}"
        );
    }
}

fn the_iteration_alters_neither_momentum_nor_gradient(device: &Device) {
    let options = with(|options: &mut Options| {
        (options.momentum_type, options.nesterov, options.lr) = (DType::Bf16, false, 0.0)
    });
    let arrays = [1, 2].map(|seed| Array::noise(DType::Bf16, &[16, 48], seed, 1.0));
    let [weight, gradient] = arrays.each_ref().map(|array| array.upload(device).unwrap());
    let mut optimizer = Optimizer::builder(device)
        .group(Group::new(options, vec![Parameter::new("w", &weight)]))
        .build()
        .unwrap();
    assert_eq!(optimizer.step(&[Some(&gradient)]), Ok(Outcome::Stepped));
    let after = [&weight, &gradient, &optimizer.state("w").unwrap().momentum]
        .map(|tensor| Array::download(tensor).unwrap());
    assert_eq!(after.each_ref(), [&arrays[0], &arrays[1], &arrays[1]]);
}

/// An upper bound within 1%: the Frobenius norm of a high power of U·Uᵀ.
fn largest_singular_value(u: ArrayView2<f32>) -> f64 {
    let u = u.mapv(f64::from);
    let power = (0..7).fold(u.dot(&u.t()), |power, _| power.dot(&power));
    power.iter().map(|value| value * value).sum::<f64>().powf(1.0 / 512.0)
}

fn low_rank_input_stays_bounded(device: &Device) {
    let (seeds, rows, columns) = (200, 32, 96);
    let factor = |size: (usize, usize), seed| {
        Array2::from_shape_vec(size, noise(&[size.0, size.1], seed).values()).unwrap()
    };
    for rank in [1, 4] {
        let values: Vec<f32> = (0..seeds as u64)
            .flat_map(|seed| {
                factor((rows, rank), 2 * seed).dot(&factor((rank, columns), 2 * seed + 1))
            })
            .collect();
        let input = Tensor::from_f32(device, DType::F32, &[seeds, rows, columns], &values).unwrap();
        let output = Tensor::zeros(device, DType::F32, input.shape()).unwrap();
        for table in ["classic", "quintic", "polar-express"] {
            for (method, operand) in [
                (Method::Standard, DType::F16),
                (Method::Standard, DType::Bf16),
                (Method::Gram, DType::F16),
            ] {
                let iteration = with(|it: &mut Iteration| {
                    (it.coefficients, it.method, it.operand) =
                        (table.parse().unwrap(), method, operand)
                });
                Orthogonalizer::new(device, iteration, Settings::default())
                    .unwrap()
                    .run(&input, &output)
                    .unwrap();
                for (seed, u) in output.to_f32().unwrap().chunks(rows * columns).enumerate() {
                    let largest =
                        largest_singular_value(ArrayView2::from_shape((rows, columns), u).unwrap());
                    assert!(
                        (0.5..=1.3).contains(&largest),
                        "rank {rank}, {table}, {method} {operand}, seed {seed}: {largest}"
                    );
                }
            }
        }
    }
}

fn each_step_and_group_uses_its_own_options(device: &Device) {
    let mut model =
        Model::of(&[("a", &[12, 20]), ("b", &[12, 20]), ("a.bias", &[12]), ("b.bias", &[12])]);
    model
        .tensors
        .iter_mut()
        .for_each(|entry| entry.group = usize::from(entry.name.starts_with('b')));
    let mut problem = Problem::random(model, &Options::default(), 4, 0);
    for (number, step) in problem.steps.iter_mut().enumerate() {
        let options = |group: usize| {
            let change = (1 + number + 10 * group) as f64;
            with(|options: &mut Options| {
                (options.lr, options.weight_decay, options.momentum) =
                    (1e-3 * change, 0.5 / change, 0.95 - 0.01 * change);
                options.iteration.steps = 5 - group * (number / 2);
            })
        };
        step.options = vec![options(0), options(1)];
    }
    for layout in ["single", "fsdp3"] {
        run(device, &problem, layout);
    }
}

fn a_tensor_without_a_gradient_is_left_alone(device: &Device) {
    // More patterns of absence than plans are kept.
    let names = ["never", "never.bias", "w0", "w1", "bias2", "bias3"];
    let shapes: Vec<(&str, &[usize])> = names
        .iter()
        .map(|&name| (name, if name.contains("bias") { &[9][..] } else { &[5, 9] }))
        .collect();
    let problem = Problem::random(Model::of(&shapes), &Options::default(), 20, 0).map_gradients(
        |step, entry, g| {
            entry.name.chars().last()?.to_digit(10).filter(|bit| step >> bit & 1 == 1).map(|_| g)
        },
    );
    for layout in ["single", "fsdp2"] {
        let result = run(device, &problem, layout);
        assert_eq!(names.map(|name| result.tensors[name].steps), [0, 0, 10, 10, 8, 8]);
        for entry in &problem.model.tensors[..2] {
            assert_eq!(result.tensors[&entry.name].weight, problem.weight(entry).unwrap());
        }
    }
}

fn with_one_value(tensor: &'static str, value: f32) -> Problem {
    problem(&[("w", &[70, 70]), ("bias", &[5000])]).map_gradients(move |step, entry, g| {
        Some(mapped(&g, |index, g| {
            if (step, entry.name.as_str(), index) == (0, tensor, 4899) { value } else { g }
        }))
    })
}

fn the_guard_holds_each_route_to_its_limit(device: &Device) {
    for (tensor, limit) in [("w", 1e30f32), ("bias", 1e18)] {
        for (value, skips) in
            [(-limit, false), (limit.next_up(), true), (f32::NAN, true), (f32::NEG_INFINITY, true)]
        {
            let result = run(device, &with_one_value(tensor, value), "single");
            assert_eq!(result.skipped, [skips.then(|| tensor.into()), None]);
            assert!(result.tensors[tensor].weight.values().iter().all(|w| w.is_finite()));
        }
    }
}

fn without_the_guard_nans_have_the_same_bits(device: &Device) {
    for (tensor, value) in
        [("w", -f32::NAN), ("w", f32::INFINITY), ("bias", -f32::NAN), ("bias", f32::INFINITY)]
    {
        let result = run_with(
            device,
            &with_one_value(tensor, value),
            "fsdp2",
            &with(|settings: &mut Settings| settings.guard = false),
        );
        assert!(result.tensors[tensor].weight.values()[4899].is_nan());
    }
}

fn the_orthogonalizer_equals_the_oracle_for_any_output(device: &Device) {
    let settings = with(|settings: &mut Settings| settings.workspace_bytes = 60_000);
    let mut orthogonalizer = Orthogonalizer::new(device, Iteration::default(), settings).unwrap();
    for shape in [&[5, 24, 72][..], &[2, 3, 72, 24], &[7, 13], &[0, 4, 4]] {
        // The largest sizes that bf16 has, where a sum of squares in f32 would overflow.
        let input = Array::noise(DType::F32, shape, 1, 5e37);
        let expected =
            reference::orthogonalize(tensor_core(device), "input", &input, &Iteration::default())
                .unwrap()
                .values();
        for &dtype in DType::ALL {
            let output = Tensor::zeros(device, dtype, shape).unwrap();
            orthogonalizer.run(&input.upload(device).unwrap(), &output).unwrap();
            assert_eq!(
                Array::download(&output).unwrap(),
                Array::from_values(dtype, shape, &expected),
                "{shape:?} {dtype}"
            );
        }
    }
}
