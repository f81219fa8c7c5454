//! What a caller can do around a step: write the weights before it, or refuse it.

use orthostep::*;

use crate::support::*;

on_each_backend!(
    a_step_follows_weights_that_were_written,
    a_refusal_reaches_every_rank_and_a_retry_works
);

/// Takes a step, overwrites the first half of each weight, and takes a step at rate 0.
/// Returns, for each tensor, its master copy before the writing and after the second step.
pub fn overwritten(device: &Device, settings: Settings, refresh: bool) -> [[Vec<f32>; 2]; 2] {
    let (names, shapes) = (["w", "bias"], [&[64, 80][..], &[5120]]);
    let weights = shapes.map(|shape| {
        Tensor::from_f32(device, DType::Bf16, shape, &noise(shape, 0).values()).unwrap()
    });
    let gradients = shapes.map(|shape| noise(shape, 1).upload(device).unwrap());
    let mut options = with(|options: &mut Options| options.master_weights = true);
    let parameters = names.iter().zip(&weights).map(|(name, it)| Parameter::new(*name, it));
    let group = Group::new(options.clone(), parameters.collect());
    let mut optimizer = Optimizer::builder(device).group(group).settings(settings).build().unwrap();
    let masters = |optimizer: &Optimizer| {
        names.map(|name| optimizer.state(name).unwrap().master.as_ref().unwrap().to_f32().unwrap())
    };

    assert_eq!(optimizer.step(&gradients.each_ref().map(Some)), Ok(Outcome::Stepped));
    let before = masters(&optimizer);
    for weight in &weights {
        let mut bytes = weight.to_bytes().unwrap();
        bytes[..5120].copy_from_slice(&half::bf16::from_f32(9.0).to_le_bytes().repeat(2560));
        weight.write_bytes(&bytes).unwrap();
    }
    options.lr = 0.0;
    optimizer.set_options(0, options).unwrap();
    match refresh {
        true => optimizer.refresh_masters().unwrap(),
        false => assert_eq!(optimizer.step(&gradients.each_ref().map(Some)), Ok(Outcome::Stepped)),
    }
    let after = masters(&optimizer);
    [0, 1].map(|tensor| [before[tensor].clone(), after[tensor].clone()])
}

/// The written half is taken, and the other keeps the bits that bf16 lacks.
#[track_caller]
pub fn assert_followed(masters: [[Vec<f32>; 2]; 2]) {
    for [before, after] in masters {
        assert!(before[2560..].iter().any(|value| value.to_bits() & 0xffff != 0));
        assert_eq!(after, [&[9.0; 2560], &before[2560..]].concat());
    }
}

fn a_step_follows_weights_that_were_written(device: &Device) {
    for offload in [Offload::None, Offload::All] {
        let settings = |follows| {
            with(|it: &mut Settings| (it.offload, it.follow_weights) = (offload, follows))
        };
        assert_followed(overwritten(device, settings(true), false));
        assert_followed(overwritten(device, settings(true), true));
        assert!(
            overwritten(device, settings(false), false)
                .iter()
                .all(|[before, after]| before == after)
        );
    }
}

fn a_refusal_reaches_every_rank_and_a_retry_works(device: &Device) {
    on_ranks(2, device, TIME_LIMIT, |rank, device, transport| {
        let weight = Tensor::zeros(device, DType::F32, &[8, 8]).unwrap();
        let group = Group::new(Options::default(), vec![Parameter::new("w", &weight)]);
        let mut optimizer =
            Optimizer::builder(device).group(group).transport(transport).build().unwrap();
        let gradient = noise(&[8, 8], 0).upload(device).unwrap();
        if rank == 1 {
            let error = Error::Option { name: "lr".into(), reason: "it is NaN".into() };
            assert_eq!(Optimizer::refuse_together(&mut [&mut optimizer], error.clone()), error);
        } else {
            assert_refused(optimizer.step(&[Some(&gradient)]), &["rank 1", "option lr: it is NaN"]);
        }
        assert_eq!(weight.to_f32().unwrap(), [0.0; 64]);
        assert_eq!(optimizer.step(&[Some(&gradient)]), Ok(Outcome::Stepped));
        assert_eq!(weight.to_bytes().unwrap(), step_alone(device, "w", &noise(&[8, 8], 0)));
        assert_eq!(optimizer.state("w").unwrap().steps, 1);
    });
}
