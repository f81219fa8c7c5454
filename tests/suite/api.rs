//! What the library refuses, and what it promises about memory.

use orthostep::*;
use rstest::rstest;

use crate::support::*;

fn zeros(dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::zeros(&Device::cpu(), dtype, shape).unwrap()
}

#[rstest]
#[case(|o: &mut Options| o.lr = -1.0, "option lr")]
#[case(|o: &mut Options| o.weight_decay = f64::NAN, "option weight decay")]
#[case(|o: &mut Options| o.momentum = 1.0, "option momentum")]
#[case(|o: &mut Options| o.momentum_type = DType::F16, "f32 or bf16")]
#[case(|o: &mut Options| o.adamw.betas.1 = 2.0, "beta2")]
#[case(|o: &mut Options| o.adamw.eps = 0.0, "AdamW eps")]
#[case(|o: &mut Options| o.iteration.steps = 101, "from 1 to 100")]
#[case(|o: &mut Options| o.iteration.restarts = Some(vec![3, 2]), "ascending")]
#[case(|o: &mut Options| o.iteration.coefficients = Coefficients::Custom(vec![]), "one or more rows")]
#[case(|o: &mut Options| (o.iteration.method, o.iteration.operand) = (Method::Gram, DType::Bf16), "f16 for the gram method")]
fn bad_options_are_refused_at_the_start_and_later(
    #[case] change: fn(&mut Options),
    #[case] words: &str,
) {
    assert_refused(
        Optimizer::builder(&Device::cpu()).group(Group::new(with(change), vec![])).build(),
        &[words],
    );
    let mut optimizer = optimizer(&Device::cpu(), vec![]).unwrap();
    assert_refused(optimizer.set_options(0, with(change)), &[words]);
    assert_eq!(optimizer.options(), [Options::default()]);
}

#[test]
fn bad_parameters_are_refused_by_name() {
    let refused = |parameters, words: &str| {
        assert_refused(optimizer(&Device::cpu(), parameters), &["tensor w", words])
    };
    let (matrix, other) = (zeros(DType::F32, &[4, 6]), zeros(DType::F32, &[4, 6]));
    let view = |offset, strides| {
        Tensor::view(matrix.memory(), DType::F32, offset, &[2, 6], Some(strides)).unwrap()
    };
    let mesh = |size, placement| Sharding::new(&[size], &[placement]).unwrap();
    refused(vec![Parameter::new("w", &zeros(DType::F16, &[4, 6]))], "f32 or bf16");
    refused(vec![Parameter::new("w", &matrix), Parameter::new("w", &other)], "two parameters");
    refused(
        vec![Parameter::new("v", &view(0, &[6, 1])), Parameter::new("w", &view(6, &[6, 1]))],
        "overlaps that of v",
    );
    refused(vec![Parameter::new("w", &view(0, &[0, 1]))], "cannot be updated");
    refused(
        vec![Parameter::new("w", &zeros(DType::F32, &[4])).route(Route::Matrix)],
        "two or more axes",
    );
    refused(
        vec![Parameter::new("w", &matrix).route(Route::FusedMatrix(vec![1, 2]))],
        "do not add up",
    );
    refused(
        vec![Parameter::new("w", &matrix).sharded(&[8, 6], mesh(2, Placement::Shard(0)))],
        "mesh has 2 ranks",
    );
    refused(
        vec![Parameter::new("w", &matrix).sharded(&[4, 6], mesh(1, Placement::Shard(2)))],
        "no dimension 2",
    );
    refused(
        vec![Parameter::new("w", &matrix).sharded(&[4, 6], mesh(1, Placement::Flat))],
        "has shape [24]",
    );
}

#[test]
fn bad_steps_are_refused_and_change_nothing() {
    let (weight, gradient) = (zeros(DType::F32, &[4, 6]), noise(&[4, 6], 1));
    let good = gradient.upload(&Device::cpu()).unwrap();
    let mut optimizer = optimizer(&Device::cpu(), vec![Parameter::new("w", &weight)]).unwrap();
    assert_refused(optimizer.step(&[]), &["0 were given for 1"]);
    assert_refused(
        optimizer.step(&[Some(&zeros(DType::F32, &[6, 4]))]),
        &["tensor w", "[6, 4]", "[4, 6]"],
    );
    assert_refused(optimizer.step(&[Some(&weight)]), &["tensor w", "overlaps"]);
    assert_refused(optimizer.step_and_clip(&[Some(&good)], &[]), &["without QK-clip"]);
    assert_refused(
        optimizer.set_options(0, with(|options: &mut Options| options.master_weights = true)),
        &["fixed"],
    );
    assert_refused(optimizer.set_options(1, Options::default()), &["option group"]);
    assert_eq!(optimizer.step(&[Some(&good)]), Ok(Outcome::Stepped));
    assert_eq!(weight.to_bytes().unwrap(), step_alone(&Device::cpu(), "w", &gradient));
}

#[rstest]
#[case("wk", 3, 2, 1, "a divisor of the 3 query heads")]
#[case("wk", 2, 0, 1, "needs rows 0 to 0")]
#[case("wk", 2, 2, 5, "needs rows 0 to 10")]
#[case("wq", 2, 2, 1, "twice")]
#[case("wv", 2, 2, 1, "tensor wv")]
fn impossible_heads_are_refused(
    #[case] key: &str,
    #[case] query_heads: usize,
    #[case] key_heads: usize,
    #[case] rows: usize,
    #[case] words: &str,
) {
    let parameters = ["wq", "wk"].map(|name| Parameter::new(name, &zeros(DType::F32, &[8, 8])));
    let layer = Attention {
        query: "wq".into(),
        key: key.into(),
        heads: Heads::Grouped { query_heads, key_heads, rows },
    };
    let builder =
        Optimizer::builder(&Device::cpu()).group(Group::new(Options::default(), parameters.into()));
    assert_refused(builder.qk_clip(QkClip::new(vec![layer])).build(), &[words]);
}

#[test]
fn weights_move_all_together_or_not_at_all() {
    let [a, b, spare] = [(); 3].map(|()| zeros(DType::F32, &[2]));
    let parameters = vec![Parameter::new("a", &a), Parameter::new("b", &b)];
    let mut optimizer = optimizer(&Device::cpu(), parameters).unwrap();
    for (name, tensor, words) in [
        ("b", zeros(DType::F32, &[3]), "cannot become"),
        ("b", spare.clone(), "overlaps"),
        ("c", b.clone(), "does not have it"),
    ] {
        assert_refused(optimizer.move_weights(&[("a", spare.clone()), (name, tensor)]), &[words]);
    }
    optimizer.move_weights(&[("b", spare.clone())]).unwrap();
    let gradient = noise(&[2], 1).upload(&Device::cpu()).unwrap();
    assert_eq!(optimizer.step(&[Some(&gradient); 2]), Ok(Outcome::Stepped));
    let moved = [a, b, spare].map(|tensor| tensor.to_f32().unwrap() != [0.0; 2]);
    assert_eq!(moved, [true, false, true]);
}

#[test]
fn bad_views_and_sizes_are_refused() {
    let (device, tensor) = (Device::cpu(), zeros(DType::F32, &[10]));
    assert_refused(Tensor::view(tensor.memory(), DType::F32, 1, &[10], None), &["reaches past"]);
    assert_refused(
        Tensor::view(tensor.memory(), DType::F32, 0, &[3], Some(&[usize::MAX])),
        &["reaches past"],
    );
    assert_refused(Tensor::from_f32(&device, DType::F32, &[2, 2], &[0.0]), &["do not fit"]);
    assert_refused(Tensor::zeros(&device, DType::F32, &[usize::MAX, 2]), &["2^40"]);
    assert_refused(Tensor::zeros(&device, DType::F32, &[1; 9]), &["8 axes"]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_works_on_the_callers_stream_and_memory() {
    let (own, gradient) = (gpu(), noise(&[40, 72], 1));
    let buffer = Tensor::zeros(&own, DType::F32, &[40, 72]).unwrap();
    // SAFETY: `own` and `buffer` outlive everything that is made from their handles.
    let (device, memory) = unsafe {
        let device = Device::cuda_stream(0, own.raw_stream().unwrap()).unwrap();
        (device.clone(), Memory::from_raw(&device, buffer.address(), buffer.memory().len(), ()))
    };
    let weight = Tensor::view(&memory, DType::F32, 0, &[40, 72], None).unwrap();
    let mut optimizer = optimizer(&device, vec![Parameter::new("w", &weight)]).unwrap();
    assert_refused(
        optimizer.step(&[Some(&gradient.upload(&Device::cpu()).unwrap())]),
        &["tensor w", "on cpu"],
    );
    assert_eq!(optimizer.step(&[Some(&gradient.upload(&own).unwrap())]), Ok(Outcome::Stepped));
    assert_eq!(buffer.to_bytes().unwrap(), step_alone(&Device::cpu(), "w", &gradient));
}

#[test]
fn a_new_iteration_reaches_the_tensors_of_its_own_group_alone() {
    let mut problem = problem(&[("a", &[4, 6]), ("b", &[4, 6]), ("c", &[4, 6]), ("d", &[4, 6])]);
    // Group 1 is empty.
    problem.model.tensors.iter_mut().zip([3, 2, 0, 2]).for_each(|(it, group)| it.group = group);
    problem.steps.iter_mut().for_each(|step| step.options = vec![Options::default(); 4]);
    problem.steps[1].options[1].iteration.steps = 2;
    problem.steps[1].options[2].iteration.eps = 10.0;
    run(&Device::cpu(), &problem, "fsdp2");
}
