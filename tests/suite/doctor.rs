//! `doctor --ranks`, with ranks of its own and under other launchers, on loopback.
#![cfg(target_os = "linux")]

use std::net::TcpListener;
use std::process::Stdio;

use orthostep::Device;
use rstest::rstest;
use serde_json::Value;

use crate::command::Folder;
use crate::digests::recorded;
use crate::support::*;

on_each_backend!(two_ranks_give_a_record_and_a_picture);

#[track_caller]
fn assert_is_a_check_of_two_ranks(record: &Value) {
    let cases = record["parity"].as_array().unwrap();
    assert_eq!((&record["ranks"], &cases[0]["layout"]), (&2.into(), &"fsdp2".into()));
    assert!(cases.iter().all(|it| it["equal"] == true && it["digest"] == recorded("tiny-moe")));
    // A rank sends half of each matrix that it does not own, and half of each result that it does.
    let number = |pointer| record.pointer(pointer).and_then(Value::as_f64).unwrap();
    let halves = number("/matrices") * number("/shape/0") * number("/shape/1") / 2.0;
    let (sent, ms) = (number("/exchange/sent_bytes"), number("/exchange/ms"));
    assert!((2.0 * halves..2.0 * halves + 256.0).contains(&sent), "{record}");
    assert_eq!(number("/exchange/gb_s"), sent / ms / 1e6);
}

fn two_ranks_give_a_record_and_a_picture(device: &Device) {
    let (folder, backend) = (Folder::new(), backend_name(device));
    let finished = folder.run(&format!("doctor --ranks 2 --backend {backend} --json --out r"));
    assert_is_a_check_of_two_ranks(&finished.records()[0]);
    assert_eq!(folder.read("r/doctor.jsonl"), finished.stdout.as_bytes());
    folder.run("report all r --out again --json").records();
    assert!(folder.read("r/doctor.png") == folder.read("again/doctor.png"));
}

#[test]
fn under_slurm_the_tasks_are_the_ranks_and_the_first_reports() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let start = |rank| {
        let mut command = orthostep("doctor --ranks --backend cpu --json");
        command.envs([("SLURM_PROCID", rank), ("SLURM_LOCALID", rank)]);
        command.envs([("SLURM_STEP_NUM_TASKS", "2"), ("SLURM_STEP_NUM_NODES", "1")]);
        command.env("ORTHOSTEP_PORT", port.to_string());
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let [first, second] =
        ["0", "1"].map(start).map(|it| Finished::from(it.wait_with_output().unwrap()).records());
    assert_is_a_check_of_two_ranks(&first[0]);
    assert_eq!((&first[0]["transport"], second.len()), (&"tcp".into(), 0));
}

#[rstest]
#[case(":", "--out r", "--ranks")]
#[case(":", "--ranks 2 --backend oracle", "oracle")]
#[case(":", "--ranks 2000 --backend cpu", "at most 1024 ranks")]
#[case(":", "--ranks 2 --backend cpu --out w", "w: ")]
#[case("export RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", "--ranks 3", "the 2 that the launcher")]
fn what_cannot_be_checked_is_refused(
    #[case] setup: &str,
    #[case] flags: &str,
    #[case] words: &str,
) {
    let finished = Folder::new().run_after(setup, &format!("doctor {flags}"));
    assert_says(finished.stderr, &[words]);
    assert_eq!((finished.status, finished.stdout.as_str()), (Some(2), ""));
}
