//! What safe Rust must not be able to do: overrun a buffer, or race a stream.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use orthostep::transport::{Exchange, Transport};
use orthostep::*;

use crate::support::*;

on_each_backend!(
    a_transports_buffer_is_checked,
    tensors_of_another_stream_are_ordered_with_the_step,
    pinned_state_read_from_another_thread_is_of_one_step,
);

type OnAllocate = fn(&Device, usize) -> Result<Memory>;
type OnExchange = Box<dyn Fn(&Exchange) -> Result<()> + Send + Sync>;

/// A transport with its own `allocate`, and a check before each exchange.
struct Wrapped(Arc<dyn Transport>, OnAllocate, OnExchange);

impl Transport for Wrapped {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn world_size(&self) -> usize {
        self.0.world_size()
    }

    fn all_to_all(&self, exchange: &Exchange) -> Result<()> {
        (self.2)(exchange).and_then(|()| self.0.all_to_all(exchange))
    }

    fn allocate(&self, device: &Device, bytes: usize) -> Result<Memory> {
        (self.1)(device, bytes)
    }
}

/// One matrix, cut by rows over two ranks.
fn sharded(device: &Device, transport: Wrapped) -> Result<Optimizer> {
    let weight = Tensor::zeros(device, DType::F32, &[32, 64])?;
    let sharding = Sharding::new(&[2], &[Placement::Shard(0)])?;
    let parameter = Parameter::new("w", &weight).sharded(&[64, 64], sharding);
    let group = Group::new(Options::default(), vec![parameter]);
    Optimizer::builder(device).group(group).transport(Arc::new(transport)).build()
}

fn a_transports_buffer_is_checked(device: &Device) {
    let mut wrong: Vec<OnAllocate> = vec![|device, bytes| device.allocate(bytes - 1)];
    if backend_name(device) == "cuda" {
        wrong.push(|_, bytes| Device::cpu().allocate(bytes));
        wrong.push(|device, bytes| device.allocate_pinned(bytes));
    }
    for wrong in wrong {
        on_ranks(2, device, TIME_LIMIT, |rank, device, transport| {
            // The tests' allocator rounds sizes up.
            let device = if backend_name(device) == "cuda" {
                Device::cuda(0).unwrap()
            } else {
                Device::cpu()
            };
            let allocate = if rank == 1 { wrong } else { Device::allocate };
            let built = sharded(&device, Wrapped(transport, allocate, Box::new(|_| Ok(()))));
            assert_refused(built, &["option transport", "it must give"]);
        });
    }
}

/// Keeps a GPU's stream busy for many milliseconds, and then leaves a result in the tensor.
fn slow_work(device: &Device) -> (Orthogonalizer, Tensor, Tensor) {
    let shape: &[usize] =
        if backend_name(device) == "cuda" { &[4, 2048, 2048] } else { &[4, 16, 16] };
    let input = noise(shape, 0).upload(device).unwrap();
    let [ignored, output] = [(); 2].map(|()| Tensor::zeros(device, DType::F32, shape).unwrap());
    let mut slow = Orthogonalizer::new(device, Iteration::default(), Settings::default()).unwrap();
    (0..50).for_each(|_| slow.run(&input, &ignored).unwrap());
    slow.run(&input, &output).unwrap();
    // Freeing any of them would wait for the GPU.
    std::mem::forget(ignored);
    (slow, input, output)
}

fn tensors_of_another_stream_are_ordered_with_the_step(device: &Device) {
    let other = another(device);
    let (mut slow, input, gradient) = slow_work(&other);
    let stepped = |own: &Device, before: &mut dyn FnMut()| {
        let weight = Tensor::zeros(&other, DType::F32, gradient.shape()).unwrap();
        let parameter = Parameter::new("w", &weight).route(Route::Stack);
        let group = Group::new(Options::default(), vec![parameter]);
        let settings = with(|settings: &mut Settings| settings.guard = false);
        let mut optimizer =
            Optimizer::builder(own).group(group).settings(settings).build().unwrap();
        before();
        assert_eq!(optimizer.step(&[Some(&gradient)]), Ok(Outcome::Stepped));
        weight.to_bytes().unwrap()
    };
    let expected = stepped(&other, &mut || ());
    // The gradient is zeros until the other stream has done much work, and the weight is read there.
    let zeros = Tensor::zeros(&other, DType::F32, gradient.shape()).unwrap();
    let found = stepped(device, &mut || {
        (0..50).for_each(|_| slow.run(&zeros, &gradient).unwrap());
        slow.run(&input, &gradient).unwrap();
    });
    assert!(found == expected && expected.iter().any(|&byte| byte != 0));
}

fn pinned_state_read_from_another_thread_is_of_one_step(device: &Device) {
    // A GPU's step is one queue of work. The CPU backend's is many writes, each under the lock.
    let len = if backend_name(device) == "cuda" { 1 << 22 } else { 1 << 10 };
    let weight = Tensor::zeros(device, DType::F32, &[len]).unwrap();
    let gradient = Tensor::from_f32(device, DType::F32, &[len], &vec![1.0; len]).unwrap();
    let group = Group::new(Options::default(), vec![Parameter::new("bias", &weight)]);
    let settings = with(|settings: &mut Settings| settings.offload = Offload::State);
    let mut optimizer = Optimizer::builder(device).group(group).settings(settings).build().unwrap();
    let (state, done) = (optimizer.state("bias").unwrap().clone(), AtomicBool::new(false));
    assert!(state.momentum.memory().is_pinned());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..60).for_each(|_| drop(optimizer.step(&[Some(&gradient)])));
            done.store(true, Ordering::Relaxed);
        });
        while !done.load(Ordering::Relaxed) {
            let values = state.momentum.to_f32().unwrap();
            assert!(values.iter().all(|value| *value == values[0]));
        }
    });
    assert_eq!(optimizer.state("bias").unwrap().steps, 60);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_streams_are_joined_when_a_step_fails() {
    on_ranks(2, &gpu(), TIME_LIMIT, |_, device, transport| {
        let (queued, own_stream) = (Arc::new(Mutex::new(None)), device.raw_stream());
        let kept = queued.clone();
        let fail_behind_slow_work = Box::new(move |exchange: &Exchange| {
            if exchange.device.raw_stream() == own_stream {
                return Ok(());
            }
            *kept.lock().unwrap() = Some(slow_work(exchange.device));
            Err(Error::Transport("the link is down".into()))
        });
        let transport = Wrapped(transport, Device::allocate, fail_behind_slow_work);
        let mut optimizer = sharded(device, transport).unwrap();
        let gradient = noise(&[32, 64], 0).upload(device).unwrap();
        assert_refused(optimizer.step(&[Some(&gradient)]), &["the link is down"]);

        let (_slow, _input, output) = queued.lock().unwrap().take().unwrap();
        // SAFETY: `output` keeps the bytes alive. This view reads them on the caller's stream alone.
        let memory = unsafe { Memory::from_raw(device, output.address(), 4096, output.clone()) };
        let seen = Tensor::view(&memory, DType::F32, 0, &[1024], None).unwrap().to_f32().unwrap();
        assert_eq!(seen, output.to_f32().unwrap()[..1024]);
    });
}
