//! The sweep on a user's own model: manifests, experts, types and modes.

use std::net::TcpListener;
use std::process::Stdio;

use rstest::rstest;
use serde_json::{Value, json};

use crate::command::Folder;
use crate::support::*;

fn with_manifest(manifest: &Value) -> Folder {
    let folder = Folder::new();
    folder.write("m.json", manifest.to_string());
    folder
}

fn parity(folder: &Folder, flags: &str) -> Finished {
    folder.run(&format!("parity --backend cpu --json --model m.json {flags}"))
}

fn column(finished: &Finished, field: &str) -> Vec<String> {
    finished.records().iter().filter_map(|it| it[field].as_str().map(String::from)).collect()
}

#[test]
fn a_manifests_types_and_routes_hold_unless_a_flag_overrides_them() {
    let folder = with_manifest(&json!({
        "table": {"shape": [8, 4], "dtype": "bf16", "route": "adamw"},
        "lm_head.weight": {"shape": [8, 4], "route": "matrix:transposed"},
        "wte.weight": {"shape": [8, 4]},
        "up": [8, 4],
    }));
    let plan = |flags| folder.run(&format!("plan --json --model m.json {flags}"));
    assert_eq!(column(&plan(""), "route"), ["adamw", "matrix:transposed", "adamw", "matrix"]);
    assert_eq!(column(&plan(""), "type"), ["bf16", "f32", "f32", "f32"]);
    assert_eq!(column(&plan("--route table=matrix"), "route")[0], "matrix");

    let types = ["", "--weight-type f32", "--weight-type bf16"];
    let [mixed, f32, bf16] =
        types.map(|flag| column(&parity(&folder, &format!("--layouts fsdp2 {flag}")), "digest"));
    assert_eq!(
        column(&parity(&folder, "--layouts dp2 --weight-type bf16"), "model"),
        ["m.json, in bf16"]
    );
    assert!(mixed != f32 && mixed != bf16 && f32 != bf16);
}

#[rstest]
#[case(json!({"shape": [4, 4], "dtype": "f16"}), "f32 or bf16")]
#[case(json!({"shape": [4, 4], "dtype": "int8"}), "int8")]
#[case(json!({"shape": [4, 4], "route": "muon"}), "'muon' is not one of")]
#[case(json!({"shape": [4, 4], "route": "matrix:3,3"}), "rows")]
#[case(json!({"shape": [4, 4], "rout": "adamw"}), "rout")]
#[case(json!({"dtype": "f32"}), "shape")]
fn a_bad_entry_is_named(#[case] entry: Value, #[case] words: &str) {
    let finished = with_manifest(&json!({"mlp.up": entry})).run("plan --model m.json");
    assert_says(finished.stderr, &["mlp.up", words]);
    assert_eq!(finished.status, Some(2));
}

#[test]
fn numbered_experts_are_checked_as_the_stack_that_ep_spreads() {
    let experts = (0..4).map(|index| (format!("experts.{index}.up_proj.weight"), json!([12, 8])));
    let numbered = with_manifest(&Value::Object(experts.collect()));
    let stacked = with_manifest(&json!({"experts.*.up_proj.weight": [4, 12, 8]}));
    let [numbered_run, stacked_run] =
        [&numbered, &stacked].map(|folder| parity(folder, "--layouts fsdp4_ep4"));
    assert_eq!(column(&numbered_run, "digest"), column(&stacked_run, "digest"));
    assert_says(numbered_run.stderr, &["put in stacks"]);
    let plan = numbered.run("plan --model m.json --layout fsdp4_ep4");
    assert_says(plan.stderr, &["fsdp4_ep4 is the same as fsdp4"]);
}

#[test]
fn with_no_experts_no_case_claims_to_spread_them() {
    let folder = with_manifest(&json!({"up": [12, 8]}));
    let refused = parity(&folder, "--layouts fsdp2,fsdp4_ep4");
    assert_says(refused.stderr, &["fsdp4_ep4 has no experts to spread"]);
    assert_eq!(refused.status, Some(2));
    let cases = column(&parity(&folder, "--cases experts,resume"), "case");
    assert_eq!(cases, ["experts/dp8", "experts/fsdp8", "experts/hsdp2x4", "resume/fsdp8"]);
}

#[test]
fn given_layouts_go_through_every_mode_and_into_a_picture() {
    let shapes = json!({"0.wq": [8, 8], "0.wk": [8, 8], "0.experts.w": [4, 6, 8], "norm": [8]});
    let folder = with_manifest(&shapes);
    let finished = parity(&folder, "--layouts fsdp2_ep2 --cases all --out p");
    let rows = "experts 2-experts per-replica all-gather qk-clip qk-clip-latent bf16 bf16-masters \
        offload-all offload-switched resume-offloaded offload-state resume resume-stages";
    let rows = Vec::from_iter(rows.split(' ').map(|row| format!("{row}/fsdp2_ep2")));
    assert_eq!(column(&finished, "case"), [vec!["fsdp2_ep2".into()], rows].concat());
    assert_eq!(folder.read("p/parity.jsonl"), finished.stdout.as_bytes());
    assert!(folder.read("p/parity.png").starts_with(b"\x89PNG"));
    let one = parity(&folder, "--layouts dp2,zero2 --cases resume");
    assert_eq!(column(&one, "case"), ["resume/dp2", "resume/zero2"]);
}

#[test]
fn a_launcher_with_too_few_ranks_for_some_rows_runs_the_others() {
    let folder = with_manifest(&json!({"up": [12, 8]}));
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let start = |rank| {
        let mut command = orthostep(
            "parity --backend cpu --json --model m.json --layouts fsdp2 --cases all --time-limit 60",
        );
        let variables = [
            ("RANK", rank),
            ("WORLD_SIZE", "2"),
            ("LOCAL_WORLD_SIZE", "2"),
            ("ORTHOSTEP_PORT", &port),
        ];
        command.current_dir(folder.path("")).envs(variables).env("MASTER_ADDR", "127.0.0.1");
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let [leader, _] =
        ["0", "1"].map(start).map(|it| Finished::from(it.wait_with_output().unwrap()));
    assert!(column(&leader, "case").contains(&"offload-all/fsdp2".into()));
    assert_says(leader.stderr, &["left out: resume/fsdp2 needs 3 ranks"]);
}

#[test]
fn the_kernel_cases_run_on_a_cpu_if_they_are_named() {
    let finished = Folder::new().run("parity --backend cpu --json --cases kernels --ns-steps 1");
    assert_eq!(column(&finished, "case"), ["kernels/single"]);
    assert_says(&finished.records()[0]["kernels"], &["tensor-core model"]);
}
