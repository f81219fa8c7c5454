//! Offloaded state that is fetched ahead of a step, and written back after it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use orthostep::lab::{Array, Queue, RankRunner};
use orthostep::*;

use crate::support::*;

on_each_backend!(
    any_order_of_calls_changes_no_bit_however_late_the_copies_are,
    saving_and_loading_need_no_care,
    with_no_memory_the_ring_takes_over,
);

const TENSORS: [(&str, &[usize]); 4] =
    [("a", &[40, 300]), ("experts.w", &[12, 64, 64]), ("norm", &[30_000]), ("empty", &[0])];
const NAMES: [&str; 4] = ["a", "experts.w", "norm", "empty"];

fn random(device: &Device, seed: u64) -> Vec<Tensor> {
    let tensor = |(_, shape)| Array::noise(DType::Bf16, shape, seed, 1.0).upload(device).unwrap();
    TENSORS.map(tensor).into()
}

fn build(device: &Device, offload: Offload) -> Optimizer {
    let weights = random(device, 0);
    let parameters = NAMES.iter().zip(&weights).map(|(name, it)| Parameter::new(*name, it));
    let options = with(|it: &mut Options| (it.master_weights, it.normuon) = (true, true));
    let settings =
        with(|it: &mut Settings| (it.offload, it.staging_bytes) = (offload, Some(128 << 10)));
    let builder = Optimizer::builder(device).settings(settings);
    builder.group(Group::new(options, parameters.collect())).build().unwrap()
}

fn step(optimizer: &mut Optimizer, gradients: &[Tensor]) {
    assert_eq!(optimizer.step(&Vec::from_iter(gradients.iter().map(Some))), Ok(Outcome::Stepped));
}

fn bits(optimizer: &Optimizer) -> Vec<Vec<u8>> {
    let snapshot = optimizer.snapshot().unwrap();
    let tensors = NAMES.iter().map(|name| snapshot.get(name).unwrap());
    let buffers =
        tensors.flat_map(|(weight, state)| state.buffers().map(|it| it.1).chain([weight]));
    buffers.map(|buffer| buffer.to_bytes().unwrap()).collect()
}

/// Never frees, so that on a GPU no free waits for the copies, and hides that a join is missing.
struct Keeping(std::sync::Mutex<Vec<Memory>>);

impl Allocator for Keeping {
    fn allocate(&self, device: &Device, bytes: usize) -> Result<Memory> {
        device.allocate(bytes).inspect(|memory| self.0.lock().unwrap().push(memory.clone()))
    }
}

fn any_order_of_calls_changes_no_bit_however_late_the_copies_are(device: &Device) {
    for (seed, queue) in (0..6).zip([Queue::Fetch, Queue::WriteBack].into_iter().cycle()) {
        let late = RankRunner::local(device, TIME_LIMIT).shuffled(seed);
        let late = late.lagging(queue, Duration::from_millis(3)).device;
        let late = late.with_allocator(Arc::new(Keeping(Default::default())));
        let mut optimizer = build(&late, if seed < 4 { Offload::All } else { Offload::State });
        let (mut resident, gradients) = (build(device, Offload::None), random(&late, 1));
        optimizer.set_early_write_back(&NAMES[..seed as usize % 3 * 2]).unwrap();
        let mut most_bytes = 0;
        for choice in noise(&[40], seed).values().into_iter().map(|it| it.to_bits() as usize >> 4) {
            let names = &NAMES[choice % 3..][..1 + choice / 3 % (4 - choice % 3)];
            match choice / 64 % 8 {
                0 => optimizer.begin_fetch(&NAMES).unwrap(),
                1 | 2 => optimizer.begin_fetch(names).unwrap(),
                3 | 4 => optimizer.begin_write_back(names).unwrap(),
                5 => optimizer.finish_write_back(names).unwrap(),
                _ => {
                    most_bytes = most_bytes.max(optimizer.fetched_bytes());
                    step(&mut optimizer, &gradients);
                    step(&mut resident, &gradients);
                }
            }
        }
        assert!(most_bytes > 0 && bits(&optimizer) == bits(&resident), "seed {seed}");
    }
}

/// On an H100, product kernels run these matrices' momentum beside their tiles.
#[test]
#[ignore = "needs a GPU"]
fn cuda_writes_back_early_only_what_a_fused_pass_has_finished() {
    let (device, names) = (gpu(), Vec::from_iter((0..2048).map(|index| format!("w{index}"))));
    let gradient = noise(&[256, 320], 1).upload(&device).unwrap();
    let zeros = |name: &String| {
        Parameter::new(name, &Tensor::zeros(&device, DType::F32, gradient.shape()).unwrap())
    };
    let group = Group::new(Options::default(), names.iter().map(zeros).collect());
    let settings = with(|it: &mut Settings| it.offload = Offload::State);
    let mut optimizer =
        Optimizer::builder(&device).settings(settings).group(group).build().unwrap();
    let all = Vec::from_iter(names.iter().map(String::as_str));
    optimizer.set_early_write_back(&all).and_then(|()| optimizer.begin_fetch(&all)).unwrap();
    step(&mut optimizer, &vec![gradient.clone(); names.len()]);
    let expected = gradient.to_bytes().unwrap();
    assert!(
        names
            .iter()
            .all(|it| optimizer.state(it).unwrap().momentum.to_bytes() == Ok(expected.clone()))
    );
    assert_says(optimizer.product_kernels().concat(), &["with passes"]);
}

fn saving_and_loading_need_no_care(device: &Device) {
    let late = &RankRunner::local(device, TIME_LIMIT).shuffled(0).device;
    let (folder, gradients) = (tempfile::tempdir().unwrap(), random(device, 1));
    let [mut optimizer, mut resident] = [Offload::All, Offload::None].map(|it| build(late, it));
    let pinned_bytes = optimizer.ledger().pinned_bytes;
    let fetched_step = |optimizer: &mut Optimizer| {
        optimizer.begin_fetch(&NAMES).unwrap();
        step(optimizer, &gradients);
    };
    [&mut optimizer, &mut resident].into_iter().for_each(fetched_step);
    assert_eq!(resident.fetched_bytes(), 0);
    assert_eq!(optimizer.fetched_bytes().next_multiple_of(4096), pinned_bytes);
    assert_eq!(optimizer.ledger().scratch_bytes, 0);

    optimizer.begin_write_back(&["a"]).unwrap();
    optimizer.save(folder.path()).unwrap();
    let snapshot = optimizer.snapshot().unwrap();
    for loads in [true, false] {
        fetched_step(&mut optimizer);
        if loads { optimizer.load(folder.path()) } else { optimizer.restore(&snapshot) }.unwrap();
        assert!(bits(&optimizer) == bits(&resident));
    }
    for each in [&mut optimizer, &mut resident] {
        fetched_step(each);
        each.refresh_masters().unwrap();
        fetched_step(each);
        each.set_offload(Offload::State).unwrap();
    }
    assert!(optimizer.fetched_bytes() == 0 && bits(&optimizer) == bits(&resident));
    assert_refused(optimizer.begin_fetch(&["other"]), &["other", "does not have it"]);
}

/// Refuses this many allocations.
struct Scarce(Arc<AtomicUsize>);

impl Allocator for Scarce {
    fn allocate(&self, device: &Device, bytes: usize) -> Result<Memory> {
        match self.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) {
            Ok(_) => Err(Error::OutOfMemory { place: "test".into(), bytes, detail: String::new() }),
            Err(_) => device.allocate(bytes),
        }
    }
}

fn with_no_memory_the_ring_takes_over(device: &Device) {
    let refusals = Arc::new(AtomicUsize::new(0));
    let scarce = device.clone().with_allocator(Arc::new(Scarce(refusals.clone())));
    let (mut optimizer, mut resident) =
        (build(&scarce, Offload::All), build(device, Offload::None));
    let gradients = random(device, 1);
    refusals.store(1, Relaxed);
    assert_refused(optimizer.begin_fetch(&NAMES), &["not enough"]);
    assert_eq!(optimizer.fetched_bytes(), 0);

    // The second step finds no room for the scratch that the first gave back.
    optimizer.begin_fetch(&NAMES).unwrap();
    for refused in [0, 1] {
        refusals.store(refused, Relaxed);
        step(&mut optimizer, &gradients);
        step(&mut resident, &gradients);
        assert_eq!(optimizer.fetched_bytes() == 0, refused == 1);
    }
    assert!(bits(&optimizer) == bits(&resident));
}
