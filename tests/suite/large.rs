//! Sizes that only a GPU can check.

use orthostep::lab::Array;
use orthostep::lab::model::Workloads;
use orthostep::*;

use crate::support::*;

#[test]
#[ignore = "needs a GPU"]
fn tuned_cuda_product_equals_the_simple_one_on_every_workload() {
    let device = Device::cuda(0).unwrap();
    assert_eq!(Workloads::get().orthogonalize.len(), 12);
    for name in Workloads::get().orthogonalize.keys() {
        let shape = Workloads::get().batch(name).unwrap();
        let input = Array::noise(DType::Bf16, &shape, 0, 1.0).upload(&device).unwrap();
        let [tuned, simple] = [ProductKernel::Auto, ProductKernel::Simple].map(|product| {
            let output = Tensor::zeros(&device, DType::F16, &shape).unwrap();
            let settings = with(|settings: &mut Settings| settings.product = product);
            let mut orthogonalizer =
                Orthogonalizer::new(&device, Iteration::default(), settings).unwrap();
            // Back to back, as the benchmark runs it.
            (0..2).for_each(|_| orthogonalizer.run(&input, &output).unwrap());
            output
        });
        assert!(tuned.to_bytes().unwrap() == simple.to_bytes().unwrap(), "{name}");

        // Its singular values are near 1, so it is neither zeros nor NaNs that agree.
        let first = Tensor::view(tuned.memory(), DType::F16, 0, &shape[1..], None)
            .unwrap()
            .to_f32()
            .unwrap();
        let mean_square =
            first.iter().map(|&u| f64::from(u * u)).sum::<f64>() / shape[1].min(shape[2]) as f64;
        assert!((0.7..1.1).contains(&mean_square), "{name}: {mean_square}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_reaches_past_two_to_the_31_elements() {
    let (device, shape, len) = (Device::cuda(0).unwrap(), [32_769, 256, 256], 256 * 256);
    let last_of = |tensor: &Tensor| {
        Array::download(
            &Tensor::view(tensor.memory(), tensor.dtype(), 32_768 * len, &shape[1..], None)
                .unwrap(),
        )
        .unwrap()
    };
    let gradient = Array::noise(DType::Bf16, &shape, 0, 1.0).upload(&device).unwrap();
    let weight = Tensor::zeros(&device, DType::F32, &shape).unwrap();
    let mut optimizer = optimizer(&device, vec![Parameter::new("experts.w", &weight)]).unwrap();
    assert_eq!(optimizer.step(&[Some(&gradient)]), Ok(Outcome::Stepped));
    assert!(optimizer.ledger().workspace_bytes() <= 1 << 30);
    assert!(last_of(&weight).bytes == step_alone(&Device::cpu(), "w", &last_of(&gradient)));
    assert_eq!(
        last_of(&optimizer.state("experts.w").unwrap().momentum).values(),
        last_of(&gradient).values()
    );
}
