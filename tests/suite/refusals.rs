//! Input at and past the limits, and long work.
#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use itertools::Itertools;
use orthostep::lab::{Array, files};
use orthostep::{DType, Layout};
use rstest::rstest;

use crate::command::Folder;
use crate::support::*;

/// Too little for any list of what is past a limit.
const SMALL_MEMORY: &str = "ulimit -c 0; ulimit -v 2097152; export RAYON_NUM_THREADS=2";

#[rstest]
#[case("plan --model stack.json --layout dp16384", "over 2^24")]
#[case("plan --model stacks.json", "over 2^24")]
#[case("plan --model stack.json --layout dp4 --normuon", "over 2^24")]
#[case("plan --model stack.json --layout dp4 --chunk-size 1", "over 2^19")]
#[case("plan --model wide.json --workspace-mib 1", "over 2^19")]
#[case("plan --model deepseek-v3 --staging-mib 1", "over 2^20 times")]
#[case("step --model stack.json --layout dp1024", "over 2^24")]
#[case("timeline --model stack.json --layout dp256", "over 2^24")]
#[case("report memory --model stack.json --layouts single,dp8 --out r", "over 2^24")]
#[case("tune --model stack.json --layout dp8 --out table", "over 2^24")]
#[case("bench layouts --model stack.json", "over 2^24")]
#[case("parity --model tiny-moe --layouts fsdp16384", "at most 1024 ranks")]
#[case("step --model tiny-moe --layout fsdp16384", "at most 1024 ranks")]
#[case("parity --model deepseek-v3", "--shrink")]
#[case("plan --model huge.json", "256 MiB")]
#[case("step --model g --ns-steps 0", "--ns-steps: must be from 1 to 100")]
#[case("quality --ns-steps 101", "--ns-steps: must be from 1 to 100")]
fn past_a_limit_little_memory_is_needed_to_refuse(#[case] arguments: &str, #[case] words: &str) {
    let folder = Folder::new();
    folder.write("stack.json", r#"{"experts.w": [4194304, 8, 8]}"#);
    folder.write("wide.json", r#"{"experts.w": [4194304, 512, 512]}"#);
    let stacks =
        (0..100).map(|n| format!(r#""{n}.experts.w": [{}, 8, 8]"#, 4_194_304 - n)).join(",");
    folder.write("stacks.json", format!("{{{stacks}}}"));
    std::fs::File::create(folder.path("huge.json")).unwrap().set_len(4 << 30).unwrap();
    // Loading a GPU's driver would itself need more addresses.
    let setup = format!("{SMALL_MEMORY} CUDA_VISIBLE_DEVICES=");
    let finished = folder.run_after(&setup, arguments);
    assert_says(finished.stderr, &[words]);
    assert_eq!(finished.status, Some(2));
}

#[test]
fn a_header_of_too_many_tensors_is_refused_unparsed() {
    let (folder, header) = (Folder::new(), r#""data_offsets""#.repeat((1 << 20) + 1));
    folder.write("many", [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
    for arguments in ["plan --model many", "step --weights w --grads many --out out"] {
        assert_says(folder.run(arguments).stderr, &["at most 2^20 tensors, not 1048577"]);
    }
}

#[test]
fn weights_that_no_step_can_take_are_not_saved_or_resumed() {
    let folder = Folder::new();
    files::write(&folder.path("f16"), &[("up", &Array::zeros(DType::F16, &[4, 4]))], None).unwrap();
    optimizer(&orthostep::Device::cpu(), Vec::new()).unwrap().save(folder.path("none")).unwrap();
    for arguments in ["step --weights f16 --save ck", "step --resume none"] {
        let finished = folder.run(arguments);
        assert_says(finished.stderr, &["no F32 or BF16 tensor"]);
        assert_eq!((finished.status, folder.path("ck").exists()), (Some(2), false));
    }
}

#[test]
fn a_very_long_name_and_a_very_long_empty_tensor_are_taken() {
    let (folder, name) = (Folder::new(), "n".repeat(65_536));
    folder.write("odd.json", format!(r#"{{"{name}": [4, 4], "empty": [{}, 0]}}"#, 1u64 << 40));
    for arguments in
        ["plan --layout fsdp2", "step --backend oracle", "step --backend cpu --save ck"]
    {
        let finished = folder.run_after(SMALL_MEMORY, &format!("{arguments} --model odd.json"));
        assert_eq!(finished.status, Some(0), "{arguments}: {}", finished.stderr);
    }
    assert!(folder.run("plan --json --model odd.json").records()[0]["tensor"] == name);
}

#[test]
fn a_command_that_needs_a_gpu_does_not_advise_the_cpu() {
    let folder = Folder::new();
    let finished = folder.run_after("export CUDA_VISIBLE_DEVICES=", "tune 4x64x64 --out table");
    assert_says(&finished.stderr, &["needs a machine with an NVIDIA GPU", "doctor"]);
    assert!(!finished.stderr.contains("CPU"), "{}", finished.stderr);
}

#[test]
fn long_work_has_a_forecast_and_then_progress() {
    let mut command = orthostep("step --backend cpu --model tiny-moe --steps 100000");
    let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
    let said = lines.take_while_inclusive(|line| !line.contains("of 100000 steps done")).join("\n");
    process.kill().and_then(|()| process.wait()).unwrap();
    assert_says(said, &["forecast: about", "of 100000 steps done"]);
}

#[test]
fn many_layers_are_dealt_evenly_to_stages() {
    let names = Vec::from_iter((0..100_000).rev().map(|layer| format!("layers.{}.w", 3 * layer)));
    let layout: Layout = "pp4".parse().unwrap();
    let stages = layout.assign_stages(&Vec::from_iter(names.iter().map(String::as_str)));
    assert!(stages.into_iter().eq((0..100_000).rev().map(|layer| layer / 25_000)));
}
