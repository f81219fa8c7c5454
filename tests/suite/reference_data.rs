//! Real weights and gradients of SmolLM2-135M, and what PyTorch 2.11 makes of them.

use std::path::PathBuf;

use orthostep::lab::files::TensorFile;
use orthostep::lab::{Problem, reference};
use orthostep::*;
use rstest::rstest;

use crate::digests::recorded;
use crate::support::*;

fn file(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("ORTHOSTEP_DATA").expect("ORTHOSTEP_DATA is set"))
        .join(format!("smollm2/{name}.safetensors"))
}

fn gradients() -> [PathBuf; 3] {
    ["grads-1", "grads-2", "grads-3"].map(file)
}

pub fn smollm2() -> Problem {
    let mut options = Options::preset(Preset::Torch);
    options.lr = 0.02;
    Problem::from_files(&file("weights"), &gradients(), &options, &Routing::default(), false)
        .unwrap()
}

#[test]
#[ignore = "needs ORTHOSTEP_DATA"]
fn close_to_pytorch_and_closer_to_f64() {
    let (problem, theirs) = (smollm2(), TensorFile::open(&file("torch-after-3-steps")).unwrap());
    let ours = reference::run(&problem, true).unwrap();
    let truths = reference::truth(&problem).unwrap();
    assert_eq!(truths.len(), 4);
    for (name, truth) in truths {
        let (ours, theirs) = (&ours.tensors[&name].weight, &theirs.array(&name).unwrap().unwrap());
        if ours.shape.len() == 1 {
            let apart = ours
                .values()
                .iter()
                .zip(theirs.values())
                .map(|(a, b)| (a - b).abs())
                .fold(0.0, f32::max);
            println!("{name}: at most {apart:e} apart");
            approx::assert_abs_diff_eq!(ours.values()[..], theirs.values()[..], epsilon = 1e-5);
            continue;
        }
        let [a, b] = [ours, theirs].map(|weight| weight.to_ndarray().mapv(f64::from));
        let (apart, our_error, their_error) =
            (truth.distance(&a, &b), truth.error_of(ours), truth.error_of(theirs));
        println!(
            "{name}: {apart:.4} apart; from f64, ours {our_error:.4} and PyTorch's {their_error:.4}"
        );
        assert!(apart < 0.03 && our_error < their_error, "{name}");
    }
}

#[rstest]
#[case::oracle("oracle", &["single"])]
#[case::cpu("cpu", &["single", "fsdp3", "hsdp2x4", "fsdp4_tp2", "zero7"])]
#[case::cuda("cuda", &["single", "fsdp3", "hsdp2x4", "fsdp4_tp2", "zero7"])]
#[ignore = "needs ORTHOSTEP_DATA, and for cuda a GPU"]
fn step_writes_the_recorded_bits(#[case] backend: &str, #[case] layouts: &[&str]) {
    let expected = reference::run(&smollm2(), true).unwrap();
    let out = tempfile::NamedTempFile::new().unwrap();
    for layout in layouts {
        let mut command = orthostep(&format!(
            "step --json --preset torch --lr 0.02 --backend {backend} --layout {layout}"
        ));
        command
            .arg("--weights")
            .arg(file("weights"))
            .arg("--out")
            .arg(out.path())
            .arg("--grads")
            .args(gradients());
        assert_eq!(
            Finished::of(&mut command).records()[0]["digest"],
            recorded("smollm2"),
            "{layout}"
        );
        let written = TensorFile::open(out.path()).unwrap();
        for (name, state) in &expected.tensors {
            assert!(written.array(name).unwrap().unwrap() == state.weight, "{layout}: {name}");
        }
    }
}
