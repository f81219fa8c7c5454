//! Offload changes where state is kept, and no bit.

use std::time::Duration;

use orthostep::lab::{Model, Problem, Queue, RankRunner, reference};
use orthostep::*;

use crate::support::*;

on_each_backend!(
    every_mode_gives_the_same_bits,
    switching_between_any_two_steps_changes_nothing,
    two_slots_and_a_late_stream_change_nothing,
    rows_longer_than_a_slot_go_through_in_pieces,
    skipped_steps_and_absent_gradients_leave_offloaded_state_alone,
    qk_clip_reaches_offloaded_masters,
    state_is_current_right_after_the_step,
);

/// The least staging budget, which is two slots.
fn offloaded(offload: Offload) -> Settings {
    with(|s: &mut Settings| (s.offload, s.staging_bytes) = (offload, Some(128 << 10)))
}

fn every_mode_gives_the_same_bits(device: &Device) {
    for layout in ["single", "hsdp2x2", "zero3"] {
        for &offload in Offload::ALL {
            run_with(device, &with_masters(2), layout, &offloaded(offload));
        }
    }
}

fn switching_between_any_two_steps_changes_nothing(device: &Device) {
    use Offload::*;
    let mut problem = with_masters(7);
    for (step, offload) in problem.steps.iter_mut().zip([None, State, All, None, All, State, None])
    {
        step.offload = Some(offload);
    }
    run(device, &problem, "fsdp2");
}

fn two_slots_and_a_late_stream_change_nothing(device: &Device) {
    let problem = with_masters(2);
    let expected = reference::run(&problem, true).unwrap();
    for (seed, queue) in (0..).zip([Queue::Fetch, Queue::WriteBack, Queue::Compute]) {
        for layout in ["single", "fsdp2"].map(|name| name.parse().unwrap()) {
            let world = RankRunner::local(device, TIME_LIMIT).shuffled(seed);
            let world = world.lagging(queue, Duration::from_millis(1));
            let ranks = world.run(&problem, &layout, &offloaded(Offload::All)).unwrap();
            assert_eq!(expected.first_mismatch(&ranks, &problem.model, &layout), Ok(None));
            assert_eq!(ranks[0].ledger.staging_bytes, 128 << 10);
        }
    }
}

fn rows_longer_than_a_slot_go_through_in_pieces(device: &Device) {
    let model = Model::of(&[("w", &[3, 50_001])]).with_type(DType::Bf16);
    let problem = Problem::random(model, with_masters(0).options().first().unwrap(), 2, 0);
    for layout in ["single", "fsdp2_tp2", "zero2"] {
        run_with(device, &problem, layout, &offloaded(Offload::All));
    }
}

fn skipped_steps_and_absent_gradients_leave_offloaded_state_alone(device: &Device) {
    let problem = with_masters(4).map_gradients(|step, entry, g| match (step, &*entry.name) {
        (1, "layers.1.tall") => Some(mapped(&g, |_, _| f32::NAN)),
        (2, "layers.0.wide" | "layers.1.norm") => None,
        _ => Some(g),
    });
    let ending = run_with(device, &problem, "fsdp2", &offloaded(Offload::All));
    assert_eq!(ending.tensors["layers.0.wide"].steps, 2);
}

fn qk_clip_reaches_offloaded_masters(device: &Device) {
    let model = Model::of(&[("wq", &[64, 600]), ("wk", &[64, 600])]).with_type(DType::Bf16);
    let mut problem = Problem::random(model, with_masters(0).options().first().unwrap(), 2, 0);
    let heads = Heads::Grouped { query_heads: 2, key_heads: 2, rows: 32 };
    problem.clip =
        Some(QkClip::new(vec![Attention { query: "wq".into(), key: "wk".into(), heads }]));
    problem.steps.iter_mut().for_each(|step| step.logits = Some(vec![vec![-1.0, 200.0]]));
    for layout in ["single", "fsdp3"] {
        run_with(device, &problem, layout, &offloaded(Offload::All));
    }
}

fn state_is_current_right_after_the_step(device: &Device) {
    let late =
        RankRunner::local(device, TIME_LIMIT).lagging(Queue::WriteBack, Duration::from_millis(20));
    let (device, gradient) = (&late.device, noise(&[100, 600], 1));
    let weight = Tensor::zeros(device, DType::F32, &gradient.shape).unwrap();
    let group = Group::new(Options::default(), vec![Parameter::new("w", &weight)]);
    let builder = Optimizer::builder(device).settings(offloaded(Offload::State));
    let mut optimizer = builder.group(group).build().unwrap();
    assert_eq!(optimizer.step(&[Some(&gradient.upload(device).unwrap())]), Ok(Outcome::Stepped));
    let momentum = &optimizer.state("w").unwrap().momentum;
    assert!(momentum.memory().is_pinned());
    assert!(momentum.to_bytes().unwrap() == gradient.bytes);
}
