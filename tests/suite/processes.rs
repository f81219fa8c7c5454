//! Ranks as processes, on loopback: over `tcp` anywhere, and over real NCCL on a GPU.
#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use orthostep::Device;

use crate::digests::recorded;
use crate::support::*;

on_each_backend!(
    launched_ranks_give_the_recorded_bits,
    ranks_of_another_launcher_agree_or_say_how_they_do_not,
    a_killed_rank_is_named_and_nothing_is_left,
    a_stalled_rank_is_named_and_nothing_is_left,
    ranks_do_not_outlive_their_launcher,
    the_launcher_ends_a_run_whose_ranks_have_all_stopped,
    a_terminated_launcher_ends_even_a_stopped_rank,
);

fn command(device: &Device, arguments: &str) -> Command {
    let place = if backend_name(device) == "cuda" {
        "--transport nccl"
    } else {
        "--backend cpu --transport tcp"
    };
    let mut command = orthostep(&format!("{arguments} {place}"));
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn launched_ranks_give_the_recorded_bits(device: &Device) {
    let records =
        Finished::of(&mut command(device, "parity --json --layouts pp2_fsdp2,zero3,single"))
            .records();
    assert_eq!(records.len(), 3);
    assert!(
        records
            .iter()
            .all(|record| record["equal"] == true && record["digest"] == recorded("tiny-moe"))
    );
}

/// Starts three ranks as `torchrun` would, but only those that are given arguments.
fn as_torchrun(device: &Device, arguments: &[&str]) -> Vec<Finished> {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let start = |(rank, arguments): (usize, &&str)| {
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", rank),
            ("WORLD_SIZE", 3),
            ("MASTER_PORT", usize::from(port) - 1),
        ];
        let mut command = command(
            device,
            &format!("step --json --model tiny-moe --steps 2 --layout fsdp3 {arguments}"),
        );
        command
            .envs(numbers.map(|(name, number)| (name, number.to_string())))
            .env("MASTER_ADDR", "127.0.0.1")
            .spawn()
            .unwrap()
    };
    let ranks: Vec<Child> = arguments.iter().enumerate().map(start).collect();
    ranks.into_iter().map(|rank| rank.wait_with_output().unwrap().into()).collect()
}

fn ranks_of_another_launcher_agree_or_say_how_they_do_not(device: &Device) {
    let digests: Vec<_> = as_torchrun(device, &[""; 3])
        .iter()
        .flat_map(Finished::records)
        .map(|record| record["digest"].clone())
        .collect();
    assert_eq!(digests, [recorded("tiny-moe")]);
    for (arguments, words) in [
        (&["", "", "--lr 0.5"][..], "rank 2 has 'lr: 0.5'"),
        (
            &["", "--route norm=adamw --route wq=adamw", ""],
            "rank 1 has tensor layers.0.attention.wq.weight",
        ),
        (&["", "--mode all-gather", ""], "rank 1 has 'mode: AllGather'"),
        (&["--time-limit 3"; 2], "ranks [2] did not join"),
    ] {
        for finished in as_torchrun(device, arguments) {
            assert_says(&finished.stderr, &[words]);
            assert_eq!(finished.status, Some(2));
        }
    }
}

/// A launcher whose three ranks are in the middle of an endless run.
struct Running {
    launcher: Child,
    stderr: BufReader<std::process::ChildStderr>,
    /// Process ids, by rank.
    ranks: Vec<String>,
}

impl Running {
    fn start(device: &Device) -> Self {
        let mut launcher =
            command(device, "step --model tiny-moe --steps 100000 --layout fsdp3 --time-limit 8")
                .spawn()
                .unwrap();
        let mut stderr = BufReader::new(launcher.stderr.take().unwrap());
        assert!(stderr.by_ref().lines().any(|line| line.unwrap().starts_with("transport:")));
        std::thread::sleep(Duration::from_secs(if backend_name(device) == "cuda" { 5 } else { 1 }));

        let children =
            Finished::of(Command::new("pgrep").args(["-P", &launcher.id().to_string()])).stdout;
        let mut ranks: Vec<String> = children.lines().map(String::from).collect();
        let variables =
            |id: &String| std::fs::read_to_string(format!("/proc/{id}/environ")).unwrap();
        ranks.sort_by_key(|id| {
            variables(id).split('\0').find(|pair| pair.starts_with("RANK=")).map(String::from)
        });
        assert_eq!(ranks.len(), 3);
        Self { launcher, stderr, ranks }
    }

    /// The exit status, and all that was said. The pipe closes only when every rank has ended.
    fn finish(mut self) -> (Option<i32>, String) {
        let mut said = String::new();
        self.stderr.read_to_string(&mut said).unwrap();
        (self.launcher.wait().unwrap().code(), said)
    }
}

fn signal_rank_1(device: &Device, signal: &str, fate: &str) {
    let running = Running::start(device);
    let ranks = running.ranks.clone();
    assert!(Command::new("kill").args([signal, &ranks[1]]).status().unwrap().success());
    let (status, said) = running.finish();
    assert_says(&said, &[&format!("error: rank 1 has {fate}")]);
    assert_says(
        said,
        &[
            &format!("error on rank 0: rank 1 has {fate}"),
            &format!("error on rank 2: rank 1 has {fate}"),
        ],
    );
    assert_eq!(status, Some(2));
    assert!(!ranks.iter().any(|id| Path::new("/proc").join(id).exists()));
}

fn a_killed_rank_is_named_and_nothing_is_left(device: &Device) {
    signal_rank_1(device, "-KILL", "exited");
}

fn a_stalled_rank_is_named_and_nothing_is_left(device: &Device) {
    signal_rank_1(device, "-STOP", "stalled");
}

fn ranks_do_not_outlive_their_launcher(device: &Device) {
    let mut running = Running::start(device);
    running.launcher.kill().unwrap();
    let (_, said) = running.finish();
    assert_eq!(said.matches("the launcher has exited").count(), 3, "{said}");
}

fn signal(name: &str, ids: &[String]) {
    assert!(Command::new("kill").arg(name).args(ids).status().unwrap().success());
}

fn the_launcher_ends_a_run_whose_ranks_have_all_stopped(device: &Device) {
    let running = Running::start(device);
    signal("-STOP", &running.ranks);
    let (status, said) = running.finish();
    assert_says(said, &["has stalled"]);
    assert_eq!(status, Some(2));
}

fn a_terminated_launcher_ends_even_a_stopped_rank(device: &Device) {
    let running = Running::start(device);
    signal("-STOP", &running.ranks[..1]);
    signal("-TERM", &[running.launcher.id().to_string()]);
    let (status, said) = running.finish();
    assert_says(said, &["error on rank 1: the launcher has exited (SIGTERM)"]);
    assert_eq!(status, None);
}

#[test]
fn a_rank_that_needs_no_other_still_ends_with_its_launcher() {
    let arguments = "step --model tiny-moe --steps 100000 --time-limit 8";
    let mut launcher = command(&Device::cpu(), arguments).spawn().unwrap();
    let mut stderr = BufReader::new(launcher.stderr.take().unwrap());
    assert!(stderr.by_ref().lines().any(|line| line.unwrap().contains("steps done")));
    launcher.kill().unwrap();
    let (_, said) = Running { launcher, stderr, ranks: Vec::new() }.finish();
    assert_says(said, &["error on rank 0", "the launcher has exited"]);
}

#[test]
fn connections_that_are_not_ranks_hold_up_nobody() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let start = |rank: &str| {
        let arguments = "step --json --model tiny-moe --steps 2 --layout fsdp2 --time-limit 12";
        let mut command = command(&Device::cpu(), arguments);
        command.envs([("RANK", rank), ("WORLD_SIZE", "2"), ("LOCAL_WORLD_SIZE", "2")]);
        command.env("ORTHOSTEP_PORT", port.to_string()).spawn().unwrap()
    };
    let mut leader = start("0");
    let mut connect = || loop {
        assert!(leader.try_wait().unwrap().is_none());
        match TcpStream::connect(("127.0.0.1", port)) {
            Ok(stream) => break stream,
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    // The first is a greeting from version "x", in a frame that says there is more.
    let cut = [&b"orthostp"[..], &99u64.to_le_bytes(), &[0, 1, b'x', 1, 2]].concat();
    connect().write_all(&cut).unwrap();
    let strangers = [&cut[..], b"orth", b"GET / HTTP/1.1\r\n\r\n", b"", b"", b""].map(|bytes| {
        let mut stream = connect();
        stream.write_all(bytes).unwrap();
        stream
    });
    let ranks = [start("1"), leader].map(|rank| Finished::from(rank.wait_with_output().unwrap()));
    assert_eq!(ranks[1].records()[0]["digest"], recorded("tiny-moe"));
    drop(strangers);
}
