//! Checkpoints and snapshots, through the library.

use std::fs;
use std::path::Path;

use orthostep::lab::{Model, Problem, RankRunner, reference};
use orthostep::*;

use crate::support::*;

on_each_backend!(
    a_run_resumed_under_any_layout_equals_an_unbroken_one,
    types_and_bits_survive,
    each_step_after_a_resume_uses_its_own_rates,
    a_damaged_checkpoint_is_refused_by_name,
    another_model_is_refused_by_name,
    a_snapshot_stays_as_it_was_and_can_be_gone_back_to,
    weights_alone_refresh_the_masters,
    the_first_format_still_opens,
);

/// Saves before `step` under one layout and mode, and goes on under each of the others.
fn assert_resumes(device: &Device, problem: &Problem, step: usize, runs: &[(&str, Offload)]) {
    let (folder, expected) = (tempfile::tempdir().unwrap(), reference::run(problem, true).unwrap());
    let [before, after] = problem.split(step, &folder.path().join("saved"));
    for (index, &(layout, offload)) in runs.iter().enumerate() {
        let (layout, settings) =
            (layout.parse().unwrap(), with(|s: &mut Settings| s.offload = offload));
        let part = if index == 0 { &before } else { &after };
        let mut ranks =
            RankRunner::local(device, TIME_LIMIT).run(part, &layout, &settings).unwrap();
        if index > 0 {
            for rank in &mut ranks {
                rank.skipped.resize(problem.steps.len(), None);
                rank.grad_norms.splice(0..0, expected.grad_norms[..step].iter().copied());
            }
            assert_eq!(expected.first_mismatch(&ranks, &problem.model, &layout), Ok(None));
        }
    }
}

fn a_run_resumed_under_any_layout_equals_an_unbroken_one(device: &Device) {
    use Offload::*;
    for step in [0, 1] {
        let runs = [("fsdp2", All), ("single", None), ("zero3", State), ("hsdp2x2_tp2", All)];
        assert_resumes(device, &with_masters(2), step, &runs);
    }
    assert_resumes(device, &with_masters(2), 1, &[("pp2_zero3", None), ("fsdp8_ep2", All)]);
}

#[test]
fn the_oracle_resumes_from_the_files_of_any_layout() {
    let mut problem = with_masters(2);
    problem.model.tensors.extend(Model::of(&[("scalar", &[]), ("none", &[0, 2])]).tensors);
    let expected = reference::run(&problem, true).unwrap().tensors;
    for layout in ["single", "pp2_zero3", "hsdp2x2_tp2"] {
        let folder = tempfile::tempdir().unwrap();
        let [before, after] = problem.split(1, &folder.path().join("saved"));
        let runner = RankRunner::local(&Device::cpu(), TIME_LIMIT);
        runner.run(&before, &layout.parse().unwrap(), &Settings::default()).unwrap();
        assert!(reference::run(&after, true).unwrap().tensors == expected, "{layout}");
    }
}

fn types_and_bits_survive(device: &Device) {
    for weight in [DType::F32, DType::Bf16] {
        for momentum in [DType::F32, DType::Bf16] {
            let model =
                Model::of(&[("w", &[9, 14]), ("bias", &[9]), ("scalar", &[]), ("none", &[0, 2])]);
            let options = with(|options: &mut Options| options.momentum_type = momentum);
            let problem = Problem::random(model.with_type(weight), &options, 2, 0);
            assert_resumes(
                device,
                &problem,
                2,
                &[("fsdp2", Offload::None), ("zero3", Offload::State)],
            );
        }
    }
}

fn each_step_after_a_resume_uses_its_own_rates(device: &Device) {
    let mut problem =
        Problem::random(Model::of(&[("a", &[6, 8]), ("b", &[8])]), &Options::default(), 4, 0);
    problem.model.tensors[1].group = 1;
    for (number, step) in (1..).zip(&mut problem.steps) {
        let of_group = |lr: f64| {
            with(|o: &mut Options| {
                (o.lr, o.weight_decay) = (lr / f64::from(number), lr * f64::from(number))
            })
        };
        step.options = vec![of_group(0.1), of_group(0.03)];
    }
    assert_resumes(device, &problem, 2, &[("fsdp2", Offload::None), ("fsdp3", Offload::None)]);
}

/// A bf16 matrix with a master copy, and a vector.
struct Small {
    optimizer: Optimizer,
    weights: Vec<Tensor>,
    device: Device,
}

impl Small {
    const SHAPES: [(&str, &[usize]); 2] = [("w", &[6, 8]), ("bias", &[6])];

    fn new(device: &Device, shapes: &[(&str, &[usize])], change: fn(&mut Options)) -> Self {
        let zeros =
            |&(_, shape): &(_, &[usize])| Tensor::zeros(device, DType::Bf16, shape).unwrap();
        let weights: Vec<_> = shapes.iter().map(zeros).collect();
        let parameters = shapes.iter().zip(&weights).map(|(shape, w)| Parameter::new(shape.0, w));
        let mut options = with(|options: &mut Options| options.master_weights = true);
        change(&mut options);
        let builder = Optimizer::builder(device).group(Group::new(options, parameters.collect()));
        Self { optimizer: builder.build().unwrap(), weights, device: device.clone() }
    }

    fn after(device: &Device, steps: u64) -> Self {
        let mut small = Self::new(device, &Self::SHAPES, |_| {});
        (0..steps).for_each(|seed| small.step(seed));
        small
    }

    fn step(&mut self, seed: u64) {
        let gradient = |weight: &Tensor| noise(weight.shape(), seed).upload(&self.device).unwrap();
        let gradients: Vec<_> = self.weights.iter().map(gradient).collect();
        assert_eq!(
            self.optimizer.step(&gradients.iter().map(Some).collect::<Vec<_>>()),
            Ok(Outcome::Stepped)
        );
    }

    /// Everything that a load replaces.
    fn contents(&self) -> (Vec<Vec<u8>>, Vec<u64>, Vec<Options>) {
        let states = || ["w", "bias"].into_iter().filter_map(|name| self.optimizer.state(name));
        let buffers =
            states().flat_map(|s| [Some(&s.momentum), s.variance.as_ref(), s.master.as_ref()]);
        let bytes = buffers.flatten().chain(&self.weights).map(|tensor| tensor.to_bytes().unwrap());
        (
            bytes.collect(),
            states().map(|state| state.steps).collect(),
            self.optimizer.options().into(),
        )
    }

    #[track_caller]
    fn assert_refuses(&mut self, folder: &Path, words: &[&str]) {
        let before = self.contents();
        assert_refused(self.optimizer.load(folder), words);
        assert_eq!(self.contents(), before);
    }
}

#[test]
fn a_first_save_syncs_every_folder_that_gains_a_name() {
    let (folder, (sender, synced)) = (tempfile::tempdir().unwrap(), std::sync::mpsc::channel());
    intercept_disk(Box::new(move |call, path| {
        if let DiskCall::Sync = call {
            sender.send(path.canonicalize()?).unwrap();
        }
        Ok(())
    }));
    let root = folder.path().canonicalize().unwrap();
    Small::after(&Device::cpu(), 1).optimizer.save(root.join("runs/first/last")).unwrap();
    let synced: Vec<_> = synced.try_iter().collect();
    for parent in [root.join("runs/first"), root.join("runs"), root] {
        assert!(synced.contains(&parent), "{parent:?} is not in {synced:?}");
    }
}

fn a_damaged_checkpoint_is_refused_by_name(device: &Device) {
    let (folder, saved, mut other) =
        (tempfile::tempdir().unwrap(), Small::after(device, 2), Small::after(device, 1));
    saved.optimizer.save(folder.path()).unwrap();
    for name in ["manifest.json", "save-1.rank-00000.safetensors"] {
        let path = folder.path().join(name);
        let whole = fs::read(&path).unwrap();
        for at in (0..whole.len()).step_by(7).filter(|&at| !whole[at].is_ascii_whitespace()) {
            let mut altered = whole.clone();
            altered[at] ^= 4;
            for bytes in [&altered, &whole[..at]] {
                fs::write(&path, bytes).unwrap();
                other.assert_refuses(folder.path(), &[name]);
            }
        }
        fs::remove_file(&path).unwrap();
        other.assert_refuses(folder.path(), &[name, "missing"]);
        fs::write(&path, whole).unwrap();
    }

    let manifest = folder.path().join("manifest.json");
    let text = fs::read_to_string(&manifest).unwrap();
    fs::write(&manifest, text.replace("\"version\": 1", "\"version\": 2")).unwrap();
    other.assert_refuses(folder.path(), &["version 2"]);
    fs::write(&manifest, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    other.optimizer.load(folder.path()).unwrap();
    assert_eq!(other.contents(), saved.contents());
}

fn another_model_is_refused_by_name(device: &Device) {
    let (folder, [w, bias]) = (tempfile::tempdir().unwrap(), Small::SHAPES);
    Small::after(device, 1).optimizer.save(folder.path()).unwrap();
    let refuses = |shapes: &[_], change, words: &[&str]| {
        let mut other = Small::new(device, shapes, change);
        other.step(5);
        other.assert_refuses(folder.path(), &[&["different model"], words].concat());
    };
    refuses(&[w], |_| {}, &["tensor bias", "is not here"]);
    refuses(&[w, bias, ("more", &[2])], |_| {}, &["tensor more", "not saved"]);
    refuses(&[("w", &[8, 6]), bias], |_| {}, &["tensor w", "[6, 8]", "[8, 6]"]);
    refuses(&[w, bias], |o| o.momentum_type = DType::Bf16, &["f32 momentum", "bf16 momentum"]);
    refuses(&[w, bias], |o| o.master_weights = false, &["no master"]);
}

fn a_snapshot_stays_as_it_was_and_can_be_gone_back_to(device: &Device) {
    let mut small = Small::after(device, 1);
    small.optimizer.set_offload(Offload::All).unwrap();
    let (snapshot, before) = (small.optimizer.snapshot().unwrap(), small.contents());
    small.step(9);
    assert_eq!(snapshot.get("w").unwrap().1.momentum.to_bytes().unwrap(), before.0[0]);
    assert_ne!(small.contents(), before);
    small.optimizer.restore(&snapshot).unwrap();
    small.step(1);
    assert_eq!(small.contents(), Small::after(device, 2).contents());
    let mut other = Small::new(device, &Small::SHAPES[..1], |_| {});
    assert_refused(other.optimizer.restore(&snapshot), &["snapshot", "tensor bias"]);
}

fn weights_alone_refresh_the_masters(device: &Device) {
    let (folder, saved, mut other) =
        (tempfile::tempdir().unwrap(), Small::after(device, 3), Small::after(device, 1));
    saved.optimizer.save(folder.path()).unwrap();
    other.optimizer.set_offload(Offload::All).unwrap();
    other.optimizer.load_weights(folder.path()).unwrap();
    let state = other.optimizer.state("w").unwrap();
    for tensor in [&other.weights[0], state.master.as_ref().unwrap()] {
        assert_eq!(tensor.to_f32(), saved.weights[0].to_f32());
    }
    assert_eq!((state.momentum.to_f32().unwrap(), state.steps), (noise(&[6, 8], 0).values(), 1));
}

/// These files are never made again: every release must open them as they are.
fn the_first_format_still_opens(device: &Device) {
    macro_rules! files {
        ($($name:literal),+) => {
            [$(($name, &include_bytes!(concat!("../data/checkpoint-1/", $name))[..])),+]
        };
    }
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in
        files!("manifest.json", "save-1.rank-00000.safetensors", "save-1.rank-00001.safetensors")
    {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let digest = |arguments: &str| {
        let mut command =
            orthostep(&format!("step --json --backend {} {arguments}", backend_name(device)));
        Finished::of(command.current_dir(folder.path())).records()[0]["digest"].clone()
    };
    fs::write(
        folder.path().join("model.json"),
        r#"{"w": [4, 6], "experts.w": [2, 3, 4], "bias": [3]}"#,
    )
    .unwrap();
    assert_eq!(
        digest("--model model.json --steps 1 --resume ."),
        digest("--model model.json --steps 3 --preset keller --momentum-type bf16")
    );
}
