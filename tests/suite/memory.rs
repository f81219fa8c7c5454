//! The ledger, against the forecast, the allocator and the driver; and too little memory.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use orthostep::lab::forecast::Setup;
use orthostep::lab::{Array, BenchFixture, Model};
use orthostep::*;

use crate::support::*;

on_each_backend!(
    the_allocator_the_ledger_and_the_forecast_agree,
    offload_gives_the_device_memory_back,
    deferred_state_takes_no_memory_and_changes_no_bit,
    nothing_grows_over_a_thousand_steps,
    state_just_over_a_power_of_two_pins_that_much,
    too_little_memory_is_an_error_that_loses_nothing,
    too_much_memory_is_an_error,
);

/// Counts the bytes that are held, on the device and pinned, and refuses those over a limit.
struct Meter {
    this: Weak<Self>,
    held: [AtomicUsize; 2],
    limits: [AtomicUsize; 2],
    peak: AtomicUsize,
    calls: AtomicUsize,
}

/// Keeps the real memory until the counted handle is dropped.
struct Receipt(Arc<Meter>, Memory);

impl Drop for Receipt {
    fn drop(&mut self) {
        self.0.held[0].fetch_sub(self.1.len(), Relaxed);
    }
}

impl Meter {
    fn on(device: &Device) -> (Arc<Self>, Device) {
        let meter = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            held: Default::default(),
            limits: [usize::MAX; 2].map(AtomicUsize::new),
            peak: 0.into(),
            calls: 0.into(),
        });
        (meter.clone(), device.clone().with_allocator(meter))
    }

    fn take(&self, kind: usize, bytes: usize) -> Result<()> {
        if self.held[kind].load(Relaxed) + bytes > self.limits[kind].load(Relaxed) {
            let place = ["device", "pinned host"][kind].into();
            return Err(Error::OutOfMemory { place, bytes, detail: String::new() });
        }
        self.calls.fetch_add(1, Relaxed);
        self.held[kind].fetch_add(bytes, Relaxed);
        self.peak.fetch_max(self.device_bytes(), Relaxed);
        Ok(())
    }

    fn device_bytes(&self) -> usize {
        self.held[0].load(Relaxed)
    }
}

impl Allocator for Meter {
    fn allocate(&self, device: &Device, bytes: usize) -> Result<Memory> {
        self.take(0, bytes)?;
        let memory = device.allocate(bytes)?;
        let (address, receipt) = (memory.address(), Receipt(self.this.upgrade().unwrap(), memory));
        // SAFETY: the receipt keeps the bytes, and nothing else uses them.
        Ok(unsafe { Memory::from_raw(device, address, bytes, receipt) })
    }

    fn allocate_pinned(&self, device: &Device, bytes: usize) -> Result<Memory> {
        self.take(1, bytes).and_then(|()| device.allocate_pinned(bytes))
    }
}

const STATE_BYTES: usize = 2 * 4 * 200 * 48 * 64;

fn model() -> Model {
    Model::of(&[("experts.w", &[200, 48, 64])]).with_type(DType::Bf16)
}

fn options() -> Options {
    with(|options: &mut Options| (options.master_weights, options.iteration.steps) = (true, 1))
}

fn settings(offload: Offload) -> Settings {
    with(|s: &mut Settings| (s.workspace_bytes, s.offload) = (2 << 20, offload))
}

fn the_allocator_the_ledger_and_the_forecast_agree(device: &Device) {
    for (&offload, pinned_bytes) in Offload::ALL.iter().zip([0, STATE_BYTES / 2, STATE_BYTES]) {
        let ((meter, device), settings) = (Meter::on(device), &settings(offload));
        let fixture = BenchFixture::whole(&device, &model()).unwrap();
        let before = meter.device_bytes();
        let mut optimizer = fixture.optimizer(&options(), settings).unwrap();
        fixture.step(&mut optimizer).unwrap();
        let folder = tempfile::tempdir().unwrap();
        optimizer.save(folder.path()).and_then(|()| optimizer.load(folder.path())).unwrap();

        let (ledger, layout) = (optimizer.ledger(), &"single".parse().unwrap());
        let setup = Setup { model: &model(), layout, options: &[options()], settings };
        assert_eq!(setup.totals_on(&device, None).unwrap()[0].ledger, ledger);
        assert_eq!(meter.device_bytes() - before, ledger.device_bytes());
        assert_eq!([meter.held[1].load(Relaxed), ledger.pinned_bytes], [pinned_bytes; 2]);
        assert_eq!(ledger.state_bytes, STATE_BYTES - pinned_bytes);
        assert!(ledger.staging_bytes <= pinned_bytes / 16 && ledger.workspace_bytes() <= 2 << 20);
        // Not even building, saving or loading brought the state to the device.
        assert!(meter.peak.load(Relaxed) - before < ledger.device_bytes() + (64 << 10));
    }
}

fn offload_gives_the_device_memory_back(device: &Device) {
    let (meter, device) = Meter::on(device);
    let fixture = BenchFixture::whole(&device, &model()).unwrap();
    let before = meter.device_bytes();
    let mut optimizer = fixture.optimizer(&options(), &settings(Offload::None)).unwrap();
    for offload in [Offload::All, Offload::State, Offload::None] {
        optimizer.set_offload(offload).unwrap();
        let held = meter.device_bytes() - before;
        let built_so = fixture.optimizer(&options(), &settings(offload)).unwrap().ledger();
        assert_eq!((optimizer.ledger(), held), (built_so, built_so.device_bytes()));
    }
}

fn deferred_state_takes_no_memory_and_changes_no_bit(device: &Device) {
    let (meter, device) = Meter::on(device);
    let upload = |seed| Array::noise(DType::Bf16, &[24, 16], seed, 1.0).upload(&device).unwrap();
    let (gradient, folder) = (upload(1), tempfile::tempdir().unwrap());
    let builder = |weight: &Tensor| {
        Optimizer::builder(&device).group(Group::new(options(), vec![Parameter::new("w", weight)]))
    };
    let step = |optimizer: &mut Optimizer| {
        assert_eq!(optimizer.step(&[Some(&gradient)]), Ok(Outcome::Stepped));
        let snapshot = optimizer.snapshot().unwrap();
        let (weight, state) = snapshot.get("w").unwrap();
        [weight, &state.momentum, state.master.as_ref().unwrap()].map(|it| it.to_bytes().unwrap())
    };
    let mut usual = builder(&upload(0)).build().unwrap();
    let snapshot = usual.save(folder.path()).and_then(|()| usual.snapshot()).unwrap();
    let expected = step(&mut usual);

    type Need<'a> = &'a dyn Fn(&mut Optimizer) -> Result<()>;
    let needs: [Need; 6] = [
        &|_| Ok(()),
        &Optimizer::allocate_state,
        &|it| it.set_steps("w", 0),
        &|it| it.load(folder.path()),
        &|it| it.load_weights(folder.path()),
        &|it| it.restore(&snapshot),
    ];
    for need in needs {
        let (weight, pinned) = (upload(0), meter.held[1].load(Relaxed));
        let mut deferred = builder(&weight).defer_state().build().unwrap();
        assert_eq!(deferred.ledger().state_bytes, 0);
        deferred.set_offload(Offload::All).and_then(|()| deferred.refresh_masters()).unwrap();
        assert!(deferred.state("w").is_none() && meter.held[1].load(Relaxed) == pinned);
        assert_refused(deferred.save(folder.path()), &["allocate_state"]);
        assert_refused(deferred.snapshot(), &["allocate_state"]);

        meter.limits[1].store(pinned, Relaxed);
        assert_refused(deferred.step(&[Some(&gradient)]), &["not enough", "pinned"]);
        meter.limits[1].store(usize::MAX, Relaxed);
        need(&mut deferred).unwrap();
        assert!(step(&mut deferred) == expected && deferred.ledger().pinned_bytes > 0);
    }
}

fn nothing_grows_over_a_thousand_steps(device: &Device) {
    let (meter, device) = Meter::on(device);
    let model = Model::of(&[("w", &[8, 16]), ("norm", &[20_000])]).with_type(DType::Bf16);
    let fixture = BenchFixture::whole(&device, &model).unwrap();
    let mut optimizer = fixture.optimizer(&options(), &settings(Offload::All)).unwrap();
    let before = (optimizer.ledger(), meter.calls.load(Relaxed));
    for step in 1..=1000 {
        let mut options = options();
        options.lr /= f64::from(step);
        optimizer.set_options(0, options).and_then(|()| fixture.step(&mut optimizer)).unwrap();
    }
    assert_eq!((optimizer.ledger(), meter.calls.load(Relaxed)), before);
}

fn state_just_over_a_power_of_two_pins_that_much(device: &Device) {
    const BYTES: usize = (64 << 20) + (4 << 10);
    let (meter, device) = Meter::on(device);
    let fixture = BenchFixture::whole(&device, &Model::of(&[("norm", &[BYTES / 8])])).unwrap();
    let ledger = fixture.optimizer(&options(), &settings(Offload::State)).unwrap().ledger();
    assert_eq!([ledger.pinned_bytes, meter.held[1].load(Relaxed)], [BYTES; 2]);
}

fn too_little_memory_is_an_error_that_loses_nothing(device: &Device) {
    let momentum =
        |optimizer: &Optimizer| optimizer.state("experts.w").unwrap().momentum.to_bytes().unwrap();
    let [unhindered, hindered] = [false, true].map(|hindered| {
        let (meter, device) = Meter::on(device);
        let fixture = BenchFixture::whole(&device, &model()).unwrap();
        let mut optimizer = fixture.optimizer(&options(), &settings(Offload::State)).unwrap();
        fixture.step(&mut optimizer).unwrap();
        for (kind, wanted, words) in [(0, Offload::None, "device"), (1, Offload::All, "pinned")] {
            if hindered {
                meter.limits[kind].store(meter.held[kind].load(Relaxed), Relaxed);
                assert_refused(optimizer.set_offload(wanted), &["not enough", words, "MiB needed"]);
                assert_refused(fixture.optimizer(&options(), &settings(wanted)), &["not enough"]);
                assert_eq!(optimizer.offload(), Offload::State);
            }
            fixture.step(&mut optimizer).unwrap();
            meter.limits[kind].store(usize::MAX, Relaxed);
        }
        momentum(&optimizer)
    });
    assert!(unhindered == hindered);
}

fn too_much_memory_is_an_error(device: &Device) {
    let built_in =
        if backend_name(device) == "cuda" { Device::cuda(0).unwrap() } else { Device::cpu() };
    assert_refused(built_in.allocate(1 << 60), &["not enough", "MiB needed"]);
    assert_refused(built_in.allocate_pinned(1 << 60), &["not enough", "MiB needed"]);
}

/// The driver counts every process's memory, so these need the GPU to themselves.
mod alone_on_a_gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU that nothing else uses"]
    fn the_driver_counts_what_the_ledger_does() {
        let model = Model::built_in("llama-1b").unwrap().with_type(DType::Bf16);
        let fixture = BenchFixture::whole(&Device::cuda(0).unwrap(), &model).unwrap();
        for &offload in Offload::ALL {
            let settings = with(|settings: &mut Settings| settings.offload = offload);
            let (ledger, counted) = fixture.memory(&options(), &settings).unwrap();
            let ratio = counted as f64 / ledger.driver_bytes() as f64;
            println!("{offload}: the driver counts {counted} bytes, {ratio:.4} of {ledger:?}");
            assert!((0.98..=1.02).contains(&ratio));
        }
    }

    #[test]
    #[ignore = "needs a GPU that nothing else uses"]
    fn the_drivers_count_stays_over_a_thousand_steps() {
        let fixture = BenchFixture::whole(&Device::cuda(0).unwrap(), &model()).unwrap();
        let mut optimizer = fixture.optimizer(&options(), &settings(Offload::All)).unwrap();
        let [early, late] = [10, 1000].map(|steps| {
            (0..steps).for_each(|_| fixture.step(&mut optimizer).unwrap());
            fixture.driver_bytes().unwrap()
        });
        assert_eq!(early, late);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn offload_takes_little_more_host_memory_than_it_pins() {
        let records = Finished::of(&mut orthostep("bench host --json")).records();
        let ratios: Vec<f64> = records.iter().filter_map(|line| line["ratio"].as_f64()).collect();
        assert!(ratios.len() == 2 && ratios.iter().all(|r| (0.5..=1.1).contains(r)), "{ratios:?}");
    }
}
