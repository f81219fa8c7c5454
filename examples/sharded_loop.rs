//! Trains a two-layer network on four ranks, each of which keeps only a flat shard of every weight:
//! gather, use, release, reduce, step. Pass `cuda` to run on a GPU, for the same bits.
//!
//! The ranks are threads here, and the layers are worked out on the host. A trainer would use
//! `transport::Nccl`, and hand `Gathered::address` to its own kernels.

use std::sync::Arc;
use std::time::Duration;

use ndarray::{Array2, Ix2};
use orthostep::gather::{Gatherer, Lifetime, Pending, Reducer, Reduction};
use orthostep::transport::{Local, Transport};
use orthostep::{
    DType, Device, Group, Optimizer, Options, Outcome, Parameter, Placement, Preset, Sharding,
    Tensor,
};

const RANKS: usize = 4;
const STEPS: usize = 60;
const WIDTH: usize = 16;
const BATCH: usize = 32;
const NAMES: [&str; 2] = ["up.weight", "down.weight"];

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Result<()> {
    let on_gpu = std::env::args().any(|argument| argument == "cuda");
    let start = |local: Local| {
        std::thread::spawn(move || {
            train(if on_gpu { Device::cuda(0)? } else { Device::cpu() }, Arc::new(local))
        })
    };
    let threads: Vec<_> =
        Local::group(RANKS, Duration::from_secs(60)).into_iter().map(start).collect();
    for (rank, thread) in threads.into_iter().enumerate() {
        let losses = thread.join().map_err(|_| "a rank panicked")??;
        println!("rank {rank}: the loss went from {:.5} to {:.5}", losses[0], losses[STEPS - 1]);
        if losses[STEPS - 1] > losses[0] / 4.0 {
            return Err("the network did not learn".into());
        }
    }
    Ok(())
}

fn train(device: Device, transport: Arc<dyn Transport>) -> Result<Vec<f32>> {
    let (rank, shard_shape) = (transport.rank(), [WIDTH * WIDTH / RANKS]);
    let flat = Sharding::new(&[RANKS], &[Placement::Flat])?;
    let mut gatherer = Gatherer::new(&device, transport.clone())?;
    let (mut parameters, mut reduced) = (Vec::new(), Vec::new());
    for (layer, name) in NAMES.into_iter().enumerate() {
        let values: Vec<f32> = (0..shard_shape[0]).map(|i| 0.3 * noise([layer, rank, i])).collect();
        let shard = Tensor::from_f32(&device, DType::F32, &shard_shape, &values)?;
        let parameter = Parameter::new(name, &shard).sharded(&[WIDTH, WIDTH], flat.clone());
        gatherer.register(&parameter, Lifetime::UntilReleased)?;
        parameters.push(parameter);
        reduced.push(Tensor::zeros(&device, DType::F32, &shard_shape)?);
    }
    let mut reducer =
        Reducer::new(&device, transport.clone(), &parameters, DType::F32, Reduction::Mean)?;
    let group = Group::new(Options::preset(Preset::Keller), parameters);
    let mut optimizer = Optimizer::builder(&device).transport(transport).group(group).build()?;

    let use_once = |pending: Pending| -> Result<Array2<f32>> {
        let weight = pending.wait(&device)?;
        let values = ndarray::ArrayD::from_shape_vec(weight.shape(), weight.to_f32()?)?;
        weight.release();
        Ok(values.into_dimensionality::<Ix2>()?)
    };
    let mut losses = Vec::new();
    for step in 0..STEPS {
        // Both weights travel at once. The second has two users, as the backward pass needs it too.
        let mut pending = gatherer.prefetch(&[(NAMES[0], 1), (NAMES[1], 2)])?.into_iter().flatten();
        let mut next_weight = || use_once(pending.next().ok_or("a user is missing")?);

        let input = Array2::from_shape_fn((BATCH, WIDTH), |(row, column)| {
            noise([NAMES.len() + step, rank, row * WIDTH + column])
        });
        let hidden = input.dot(&next_weight()?.t());
        let error = (hidden.dot(&next_weight()?.t()) - 0.5 * &input) / BATCH as f32;
        losses.push(error.pow2().sum());
        let gradients = [error.dot(&next_weight()?).t().dot(&input), error.t().dot(&hidden)];

        for ((name, gradient), block) in NAMES.into_iter().zip(gradients).zip(&reduced) {
            let values: Vec<f32> = gradient.iter().copied().collect();
            let whole = Tensor::from_f32(&device, DType::F32, gradient.shape(), &values)?;
            reducer.reduce(name, &whole, block)?;
        }
        if let Outcome::Skipped { tensor, .. } =
            optimizer.step(&[Some(&reduced[0]), Some(&reduced[1])])?
        {
            eprintln!("step {step} was skipped: the gradient of {tensor} is not finite");
        }
    }
    Ok(losses)
}

/// From -1 to 1, and the same in every run.
fn noise(key: [usize; 3]) -> f32 {
    let mix = |hash: u64, part: usize| {
        (hash ^ (hash >> 29) ^ part as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    };
    (mix(key.into_iter().fold(1, mix), 0) >> 40) as f32 / (1 << 23) as f32 - 1.0
}
