//! Checkpoints of format 1.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use orthostep::*;
use rstest::rstest;
use safetensors::SafeTensors;

use crate::support::{read_json, run, stored};

/// The bytes of each buffer, such as `momentum/up.weight`, read without the library. In these
/// checkpoints each rank holds the run of elements that follows the last rank's.
fn stored_buffers(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut buffers = BTreeMap::<_, Vec<u8>>::new();
    for file in read_json(&folder.join("manifest.json"))["contents"]["files"].as_array().unwrap() {
        let bytes = fs::read(folder.join(file["name"].as_str().unwrap())).unwrap();
        for (key, piece) in SafeTensors::deserialize(&bytes).unwrap().iter() {
            buffers.entry(key.split('[').next().unwrap().into()).or_default().extend(piece.data());
        }
    }
    buffers
}

/// Loads a checkpoint into zeros under the default options, with a group for each of the saved
/// ones. Checks every buffer and step count against the files.
fn load(folder: &Path) -> Optimizer {
    let (device, manifest) = (Device::cpu(), read_json(&folder.join("manifest.json")));
    let tensors = manifest["contents"]["tensors"].as_array().unwrap();
    let mut builder = Optimizer::builder(&device);
    for (group, saved) in manifest["contents"]["options"].as_array().unwrap().iter().enumerate() {
        let mut options = Options::default();
        options.momentum_type = saved["momentum_type"].as_str().unwrap().parse().unwrap();
        options.master_weights = saved["master_weights"] == true;
        let parameters = tensors.iter().filter(|tensor| tensor["options"] == group).map(|tensor| {
            let text = |key: &str| tensor[key].as_str().unwrap();
            let shape: Vec<usize> = serde_json::from_value(tensor["shape"].clone()).unwrap();
            let weight = Tensor::zeros(&device, text("weight").parse().unwrap(), &shape).unwrap();
            Parameter::new(text("name"), &weight).route(text("route").parse().unwrap())
        });
        builder = builder.group(Group::new(options, parameters.collect::<Vec<_>>()));
    }
    let mut optimizer = builder.build().unwrap();
    optimizer.load(folder).unwrap();

    let (snapshot, mut loaded) = (optimizer.snapshot().unwrap(), BTreeMap::new());
    for tensor in tensors {
        let name = tensor["name"].as_str().unwrap();
        let (weight, state) = snapshot.get(name).unwrap();
        assert_eq!(tensor["steps"], state.steps, "{name}");
        for (part, buffer) in [
            ("weight", Some(weight)),
            ("master", state.master.as_ref()),
            ("momentum", Some(&state.momentum)),
            ("variance", state.variance.as_ref()),
        ] {
            loaded.extend(buffer.map(|it| (format!("{part}/{name}"), it.to_bytes().unwrap())));
        }
    }
    assert_eq!(loaded, stored_buffers(folder));
    optimizer
}

#[test]
fn the_library_loads_every_value_and_option_that_the_command_saved() {
    let mut saved = Options::default();
    (saved.lr, saved.weight_decay, saved.scale) = (0.03, 0.2, Scale::Spectral);
    (saved.momentum, saved.momentum_form, saved.nesterov) = (0.9, MomentumForm::Average, false);
    (saved.momentum_type, saved.master_weights) = (DType::Bf16, true);
    let Options { iteration, adamw, .. } = &mut saved;
    (iteration.coefficients, iteration.steps, iteration.eps) =
        (Coefficients::PolarExpress, 6, 1e-6);
    (iteration.method, iteration.restarts) = (Method::Gram, Some(vec![2, 4]));
    (adamw.lr, adamw.weight_decay) = (Some(0.004), Some(0.05));
    (adamw.betas, adamw.eps) = ((0.8, 0.99), 1e-5);
    assert_eq!(load(&stored("command-checkpoint")).options(), [saved]);
}

#[test]
fn groups_keep_their_own_options_and_the_inexact_mark_stays() {
    let mut first = Options::preset(Preset::Moonlight);
    first.master_weights = true;
    let mut second = Options::preset(Preset::Torch);
    second.lr = 0.25;
    let iteration = &mut second.iteration;
    iteration.coefficients = "3,-4.5,2;2,-1.5,0.5".parse().unwrap();
    (iteration.steps, iteration.method, iteration.operand) = (2, Method::Standard, DType::Bf16);

    let optimizer = load(&stored("library-checkpoint"));
    assert_eq!(optimizer.options(), [first, second]);
    let again = tempfile::tempdir().unwrap();
    optimizer.save(again.path()).unwrap();
    assert_eq!(read_json(&again.path().join("manifest.json"))["contents"]["inexact"], true);
}

#[rstest]
fn the_command_resumes_to_the_bits_of_an_unbroken_run(
    #[values("--backend oracle", "--backend cpu", "--backend cpu --layout fsdp2 --offload all")]
    flags: &str,
) {
    let folder = tempfile::tempdir().unwrap();
    let (checkpoint, gradients) =
        (stored("command-checkpoint"), stored("third-gradients.safetensors"));
    let files = [("--resume", checkpoint.as_path()), ("--grads", &gradients)];
    let printed = run(folder.path(), &format!("step {flags} --out out"), &files).unwrap();
    assert_eq!(printed[0]["digest"], "ca6b74ba25817f85f1650bb58e061d71");

    // The weights, with the integer tensor and the metadata of the checkpoint's extra file.
    let contents = |path: &Path| {
        let bytes = fs::read(path).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let tensors = file.iter().map(|(name, tensor)| {
            (name.to_owned(), (tensor.dtype(), tensor.shape().to_vec(), tensor.data().to_vec()))
        });
        let metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone();
        (BTreeMap::from_iter(tensors), metadata)
    };
    let expected = contents(&stored("third-weights.safetensors"));
    assert!(expected.0.contains_key("position_ids") && expected.1.is_some());
    assert_eq!(contents(&folder.path().join("out")), expected);
}
