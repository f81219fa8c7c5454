//! The global norm: what it covers, and that no order or grouping changes it.

use orthostep::lab::{Array, Model, Problem};
use orthostep::*;

use crate::support::*;

on_each_backend!(
    the_norm_equals_the_oracles_at_every_size,
    the_norm_has_no_order,
    a_skipped_step_has_a_norm_too,
    optimizers_that_step_together_share_one_norm,
    stages_must_agree_on_whether_to_clip,
);

fn clipped(max_norm: f64) -> Options {
    with(|it: &mut Options| it.max_grad_norm = Some(max_norm))
}

fn build(device: &Device, name: &str, len: usize, options: Options) -> Builder {
    let weight = Tensor::zeros(device, DType::F32, &[len]).unwrap();
    Optimizer::builder(device).group(Group::new(options, vec![Parameter::new(name, &weight)]))
}

fn upload(device: &Device, values: &[f32]) -> Tensor {
    Array::from_values(DType::F32, &[values.len()], values).upload(device).unwrap()
}

/// Of one step, and whether that was taken.
fn norm_of(device: &Device, values: &[f32]) -> (f64, bool) {
    let mut optimizer = build(device, "norm", values.len(), clipped(1.0)).build().unwrap();
    assert_eq!(optimizer.grad_norm(), None);
    let outcome = optimizer.step(&[Some(&upload(device, values))]).unwrap();
    (optimizer.grad_norm().unwrap(), outcome == Outcome::Stepped)
}

fn the_norm_equals_the_oracles_at_every_size(device: &Device) {
    let model = Model::of(&[("wide", &[9, 1500]), ("norm", &[999])]);
    // Exponents from the first to the last. Ranks and warps then differ in their highest digit.
    for (lowest, highest) in [(0, 1), (0, 30), (100, 140), (60, 185), (180, 185)] {
        let scale = move |index: usize| {
            f32::from_bits(((lowest + index / 97 % (highest - lowest)) as u32 + 1) << 23)
        };
        let problem = Problem::random(model.clone(), &clipped(1.0), 1, 5)
            .map_gradients(move |_, _, g| Some(mapped(&g, |index, g| g * scale(index))));
        let squares = model.tensors.iter().flat_map(|entry| {
            let values = problem.gradient(0, entry).unwrap().unwrap().values();
            values.into_iter().map(|g| f64::from(g).powi(2))
        });
        let plain = squares.sum::<f64>().sqrt();
        for layout in ["single", "hsdp2x3", "zero5"] {
            let norm = run(device, &problem, layout).grad_norms[0].unwrap();
            approx::assert_relative_eq!(norm, plain, epsilon = 0.0, max_relative = 3e-8);
        }
    }
}

fn the_norm_has_no_order(device: &Device) {
    let noise = noise(&[20_000], 0).values().into_iter().enumerate();
    let mut values: Vec<f32> = noise.map(|(i, g)| g * 2f32.powi(i as i32 % 61 - 50)).collect();
    let first = norm_of(device, &values);
    values.sort_by(|a, b| a.abs().total_cmp(&b.abs()));
    assert_eq!(norm_of(device, &values), first);
    values.reverse();
    assert_eq!(norm_of(device, &values), first);
}

fn a_skipped_step_has_a_norm_too(device: &Device) {
    assert_eq!(norm_of(device, &[3.0, -4.0]), (5.0, true));
    assert_eq!(norm_of(device, &[0.0, -0.0]), (0.0, true));
    assert_eq!(norm_of(device, &[2f32.powi(127), 0.0]), (2f64.powi(127), false));
    assert_eq!(norm_of(device, &[1.0, f32::NEG_INFINITY]), (f64::INFINITY, false));
    let (norm, stepped) = norm_of(device, &[f32::INFINITY, f32::NAN]);
    assert!(norm.is_nan() && !stepped);
}

fn optimizers_that_step_together_share_one_norm(device: &Device) {
    // Two stages, each with two replicas that know nothing of each other.
    let norms = on_ranks(4, device, TIME_LIMIT, |rank, device, transport| {
        let (name, value) = [("first", 3.0), ("second", 4.0)][rank / 2];
        let mut own = build(device, name, 1, clipped(1.0)).guard_group(transport).build().unwrap();
        let mut unclipped = build(device, "other", 1, Options::default()).build().unwrap();
        let (gradient, other) = (upload(device, &[value]), upload(device, &[100.0]));
        let parts: &mut [_] = &mut [
            (&mut own, &[Some(&gradient)][..], None),
            (&mut unclipped, &[Some(&other)][..], None),
        ];
        assert_eq!(Optimizer::step_together(parts), Ok(Outcome::Stepped));
        own.grad_norm()
    });
    assert_eq!(norms, [Some(5.0); 4]);
}

fn stages_must_agree_on_whether_to_clip(device: &Device) {
    on_ranks(2, device, TIME_LIMIT, |rank, device, transport| {
        let options = if rank == 0 { clipped(1.0) } else { Options::default() };
        let mut optimizer = build(device, "w", 1, options).guard_group(transport).build().unwrap();
        assert_refused(optimizer.step(&[Some(&upload(device, &[1.0]))]), &["max_grad_norm"]);
    });
}
