//! The command, as a user meets it.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use orthostep::lab::files::{self, TensorFile};
use orthostep::*;
use rstest::rstest;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use crate::support::*;

/// A folder with weights `w`, gradients `g`, and files that are wrong in one way each.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        let (matrix, bias, odd_bytes) = (noise(&[6, 10], 1), noise(&[6], 2), [0xff; 24]);
        let weights = [
            ("up", Dtype::F32, vec![6, 10], &matrix.bytes[..]),
            ("bias", Dtype::F32, vec![6], &bias.bytes),
            ("positions", Dtype::I64, vec![3], &odd_bytes),
            ("frozen", Dtype::F16, vec![3, 4], &odd_bytes),
        ];
        let views = weights.map(|(name, dtype, shape, bytes)| {
            (name, TensorView::new(dtype, shape, bytes).unwrap())
        });
        let whole =
            safetensors::serialize(views, Some(HashMap::from([("format".into(), "pt".into())])))
                .unwrap();
        for (name, bytes) in [
            ("w", &whole[..]),
            ("cut", &whole[..whole.len() - 1]),
            ("stub", &whole[..20]),
            ("empty", &[]),
            ("text", b"not tensors at all"),
        ] {
            fs::write(folder.path(name), bytes).unwrap();
        }
        for (file, name, array) in [
            ("g", "up", noise(&[6, 10], 3)),
            ("g-bias", "bias", noise(&[6], 3)),
            ("g-nan", "up", mapped(&matrix, |index, g| if index == 59 { f32::NAN } else { g })),
            ("g-shape", "up", noise(&[10, 6], 3)),
            ("g-name", "down", noise(&[6, 10], 3)),
            ("g-integer", "positions", noise(&[3], 3)),
        ] {
            files::write(&folder.path(file), &[(name, &array)], None).unwrap();
        }
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn run(&self, arguments: &str) -> Finished {
        Finished::of(orthostep(arguments).current_dir(self.0.path()))
    }

    /// As [`Self::run`], in a shell that has first run `setup`.
    pub fn run_after(&self, setup: &str, arguments: &str) -> Finished {
        let mut shell = std::process::Command::new("sh");
        shell
            .args(["-c", &format!("{setup}; exec \"$0\" {arguments}")])
            .arg(orthostep("").get_program());
        Finished::of(shell.current_dir(self.0.path()))
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }
}

fn backends_write_the_same_files(device: &Device) {
    let folder = Folder::new();
    for command in [
        "step --weights w --grads g g-bias g --preset nemo --route up=matrix:2,4",
        "orthogonalize g --coefficients 2,-1.5,0.5;1.9,-1.3,0.4",
    ] {
        for (backend, out) in [("oracle", "expected"), (backend_name(device), "found")] {
            let finished = folder.run(&format!("{command} --backend {backend} --out {out} --json"));
            assert_eq!(finished.records()[0]["backend"], backend);
            assert_says(finished.stderr, &[&format!("backend: {backend}")]);
        }
        assert_eq!(folder.read("found"), folder.read("expected"));
    }
}

on_each_backend!(backends_write_the_same_files);

#[test]
fn tensors_without_a_gradient_pass_through_even_in_place() {
    let folder = Folder::new();
    let before = folder.read("w");
    folder.run("step --weights w --grads g --out w --json").records();
    let after = folder.read("w");
    assert_eq!(
        SafeTensors::read_metadata(&after).unwrap().1.metadata().as_ref().unwrap()["format"],
        "pt"
    );
    let [before, after] = [&before, &after].map(|bytes| SafeTensors::deserialize(bytes).unwrap());
    for name in ["up", "bias", "positions", "frozen"] {
        assert_eq!(
            before.tensor(name).unwrap() == after.tensor(name).unwrap(),
            name != "up",
            "{name}"
        );
    }
}

#[test]
#[cfg(target_os = "linux")]
fn an_output_keeps_its_link_and_permissions_and_a_full_disk_is_an_error() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = Folder::new();
    let before = folder.read("w");
    fs::set_permissions(folder.path("w"), fs::Permissions::from_mode(0o600)).unwrap();
    symlink("w", folder.path("link")).unwrap();
    folder.run("step --weights w --grads g --out link --json").records();
    assert!(folder.path("link").is_symlink() && folder.read("w") != before);
    assert_eq!(fs::metadata(folder.path("w")).unwrap().permissions().mode() & 0o777, 0o600);

    let full = Finished::of(
        orthostep("plan --model tiny-moe").stdout(fs::File::create("/dev/full").unwrap()),
    );
    assert_says(full.stderr, &["standard output"]);
    assert_eq!(full.status, Some(2));
}

#[test]
fn a_skipped_step_exits_with_1_and_the_others_are_kept() {
    let folder = Folder::new();
    let skipped = folder.run("step --weights w --grads g g-nan g --out skipped --layout fsdp2");
    assert_eq!(skipped.status, Some(1));
    assert_says(skipped.stderr, &["step 2 (g-nan) was skipped", "up"]);
    folder.run("step --weights w --grads g g --out without --json").records();
    assert_eq!(folder.read("skipped"), folder.read("without"));
}

#[test]
fn orthogonalize_writes_f32() {
    let folder = Folder::new();
    files::write(
        &folder.path("in"),
        &[("stack", &lab::Array::noise(DType::Bf16, &[2, 3, 4, 16], 1, 1.0))],
        None,
    )
    .unwrap();
    folder.run("orthogonalize in --out out --json").records();
    let out = TensorFile::open(&folder.path("out")).unwrap().array("stack").unwrap().unwrap();
    assert_eq!((out.dtype, &out.shape[..]), (DType::F32, &[2, 3, 4, 16][..]));
    assert!(
        out.values()
            .chunks(16)
            .all(|row| (0.9..1.1).contains(&row.iter().map(|u| u * u).sum::<f32>()))
    );
}

#[rstest]
#[case("step --weights nowhere --grads g --out out", &["nowhere", "No such file"])]
#[case("step --weights w --grads g nowhere --out out", &["nowhere", "No such file"])]
#[case("step --weights cut --grads g --out out", &["cut", "cut short"])]
#[case("step --weights stub --grads g --out out", &["stub", "cut short"])]
#[case("step --weights empty --grads g --out out", &["empty", "not a safetensors file"])]
#[case("step --weights w --grads text --out out", &["text", "not a safetensors file"])]
#[case("step --weights . --grads g --out out", &["not a regular file"])]
#[case("step --weights w --grads g g-shape --out out", &["g-shape", "up", "[10, 6]", "[6, 10]"])]
#[case("step --weights w --grads g-name --out out", &["g-name", "down is not in w"])]
#[case("step --weights w --grads g-integer --out out", &["positions", "I64"])]
#[case("step --weights w --grads g --out nowhere/out", &["nowhere/out", "cannot be written"])]
#[case("step --weights w --grads g", &["--out"])]
#[case("step --weights w --grads g --out out --speed 3", &["--speed"])]
#[case("step --weights w --grads g --out out --preset adam", &["'adam'", "moonlight"])]
#[case("step --weights w --grads g --out out --lr -1", &["lr", "at least 0"])]
#[case("step --weights w --grads g --out out --coefficients 1,2", &["'1,2'", "a,b,c"])]
#[case("step --weights w --grads g --out out --route upp=adamw", &["'upp' matches no tensor"])]
#[case("step --weights w --grads g --out out --layout fsdp8_ep3", &["fsdp8_ep3", "ep divides"])]
#[case("step --weights w --grads g --out out --chunk-size 0", &["chunk size"])]
#[case("step --weights w --grads g --out out --backend oracle --layout fsdp2", &["whole tensors"])]
#[case("step --weights w --grads g --out out --backend cpu --transport nccl", &["cuda for the nccl transport"])]
#[case("step --weights w --grads cut --out out --transport tcp --layout fsdp2", &["cut short"])]
#[case("step --model deepseek-v3 --out out", &["not enough host memory"])]
#[case("orthogonalize g-bias --out out", &["bias", "two or more axes"])]
#[case("orthogonalize g-nan --out out", &["g-nan", "up has a NaN"])]
#[case("orthogonalize g --out out --coefficients 99,99,99", &["up", "diverged"])]
#[case("step --weights w --grads g --out out --coefficients 9,9,9", &["tensor up", "diverged"])]
#[case("step --weights w --grads g --out new/", &["new/", "cannot be written"])]
#[case("parity --cases uneven --coefficients 9,9,9", &["diverged"])]
#[case("plan --model deepseek-v3 --layout dp1024", &["replicate less"])]
#[case("parity --model llama-5", &["llama-5", "tiny-moe"])]
#[case("parity --model deepseek-v3 --layouts fsdp8", &["not enough host memory", "--shrink"])]
#[case("parity --cases nothing", &["'nothing'", "experts/dp8"])]
#[case("plan --model text", &["text", "not a safetensors file"])]
#[case("bench orthogonalize 3x0x5", &["3x0x5", "gpt2-attn"])]
fn bad_input_names_its_cause_and_writes_nothing(#[case] arguments: &str, #[case] words: &[&str]) {
    let folder = Folder::new();
    let files = || fs::read_dir(folder.0.path()).unwrap().count();
    let (before, finished) = (files(), folder.run(arguments));
    assert_says(&finished.stderr, words);
    assert_eq!((finished.status, finished.stdout.as_str(), files()), (Some(2), "", before));
}

#[test]
fn without_cuda_the_cpu_works_and_the_rest_says_what_is_missing() {
    let folder = Folder::new();
    let run = |arguments| {
        let hidden = [
            ("CUDA_VISIBLE_DEVICES", ""),
            ("ORTHOSTEP_NVRTC", "no-nvrtc"),
            ("ORTHOSTEP_NCCL", "no-nccl"),
        ];
        Finished::of(orthostep(arguments).current_dir(folder.0.path()).envs(hidden))
    };
    for arguments in [
        "step --weights w --grads g --out out --backend cuda",
        "orthogonalize g --out out --backend cuda",
        "bench step",
        "parity --transport nccl",
    ] {
        let finished = run(arguments);
        assert_says(&finished.stderr, &["is missing"]);
        assert_eq!((finished.status, folder.path("out").exists()), (Some(2), false));
    }
    assert_says(
        run("step --weights w --grads g --out out").stderr,
        &["backend: cpu", "is missing"],
    );
    assert_says(
        run("doctor").stdout,
        &["ORTHOSTEP_NVRTC names no-nvrtc", "ORTHOSTEP_NCCL names no-nccl"],
    );
}

#[test]
fn a_wheel_that_has_only_libnccl_so_2_is_found() {
    let folder = Folder::new();
    let functions = "GetErrorString GetUniqueId CommInitRankConfig CommGetAsyncError CommFinalize CommDestroy CommAbort GroupStart GroupEnd Send Recv";
    let source: String =
        functions.split(' ').map(|name| format!("void nccl{name}(void) {{}}\n")).collect();
    fs::write(
        folder.path("mock.c"),
        source + "int ncclGetVersion(int* version) { *version = 29901; return 0; }",
    )
    .unwrap();
    let lib = folder.path("nvidia/nccl/lib");
    fs::create_dir_all(&lib).unwrap();
    let mut compile = std::process::Command::new("cc");
    assert!(
        compile
            .args(["-shared", "-fPIC", "-o"])
            .args([lib.join("libnccl.so.2"), folder.path("mock.c")])
            .status()
            .unwrap()
            .success()
    );

    let doctor = |variable, path| {
        Finished::of(orthostep("doctor").env_remove("ORTHOSTEP_NCCL").env(variable, path)).stdout
    };
    assert_says(doctor("LD_LIBRARY_PATH", lib.clone()), &["2.99.1 at libnccl.so.2"]);
    assert_says(doctor("ORTHOSTEP_NCCL", lib), &["2.99.1"]);
    // A copy that the system's loader finds comes before a wheel's.
    let by_wheel = doctor("PYTHONPATH", folder.path(""));
    assert!(by_wheel.contains("2.99.1") || by_wheel.contains("at libnccl.so"), "{by_wheel}");
}

#[test]
fn a_model_is_the_same_from_a_manifest_a_file_or_a_folder() {
    let folder = Folder::new();
    let manifest = "\u{feff}{\r\n  \"bias\": [6],\r\n  \"up\": [6, 10]\r\n}\r\n";
    fs::write(folder.path("utf8.json"), manifest).unwrap();
    fs::write(
        folder.path("utf16.json"),
        manifest.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    )
    .unwrap();
    files::write(
        &folder.path("both"),
        &[("bias", &noise(&[6], 0)), ("up", &noise(&[6, 10], 0))],
        None,
    )
    .unwrap();
    fs::create_dir(folder.path("shards")).unwrap();
    for (from, to) in [("g-bias", "shards/1.safetensors"), ("g", "shards/2.safetensors")] {
        fs::copy(folder.path(from), folder.path(to)).unwrap();
    }

    let plan = |model| folder.run(&format!("plan --json --layout fsdp4 --model {model}"));
    let records = plan("utf8.json").records();
    assert_eq!(
        (&records[0]["route"], &records[0]["reason"]),
        (&"adamw".into(), &"vector or scalar".into())
    );
    assert_eq!(
        records[1]["blocks"][2],
        serde_json::json!({"rank": 2, "ranges": [[4, 6], [0, 10]]})
    );
    assert_eq!(
        records[2..].iter().map(|rank| rank["weight_bytes"].as_u64().unwrap()).collect::<Vec<_>>(),
        [88, 88, 88, 0]
    );
    for model in ["utf16.json", "both", "shards"] {
        assert_eq!(plan(model).records(), records, "{model}");
    }

    let index = r#"{"weight_map": {"bias": "1.safetensors", "up": "3.safetensors"}}"#;
    fs::write(folder.path("shards/model.safetensors.index.json"), index).unwrap();
    assert_says(plan("shards").stderr, &["3.safetensors", "No such file"]);
    for (text, words) in [
        (r#"{"a": [1], "a": [2]}"#, "a is there twice"),
        (r#"{"a": [2, -1]}"#, "tensor a needs a shape"),
        ("[]", "an object of names"),
    ] {
        fs::write(folder.path("bad.json"), text).unwrap();
        assert_says(plan("bad.json").stderr, &["bad.json", words]);
    }
}

#[test]
fn parity_prints_a_table_or_records() {
    let text = Finished::of(&mut orthostep("parity --backend cpu --cases uneven,more/zero3"));
    assert_says(text.stdout, &["uneven/fsdp8", "more/zero3", "2 of 2 cases"]);
    assert_says(text.stderr, &["forecast", "simulated"]);
    let records =
        Finished::of(&mut orthostep("parity --backend cpu --json --layouts fsdp2,pp2_zero3"))
            .records();
    assert_eq!(records.len(), 2);
    assert!(records.iter().all(|record| record["equal"] == true
        && record["digest"] == crate::digests::recorded("tiny-moe")));
}
