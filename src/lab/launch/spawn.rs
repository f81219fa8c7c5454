//! Starts this same command once for each rank, and leaves none of them behind.

use std::io;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use signal_hook::consts::SIGTERM;

use super::rank_env::{LAUNCHED, LOOPBACK, PORT, RankEnv};
use super::rendezvous::Rendezvous;
use crate::{Error, Result};

/// Set in a rank that has restarted itself to share a GPU.
const RESTARTED: &str = "ORTHOSTEP_RESTARTED";
const POLL_PERIOD: Duration = Duration::from_millis(10);
/// How long the others have to report, once the run has failed.
const GRACE: Duration = Duration::from_secs(10);

/// Kills whichever are still running when it is dropped.
struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill());
        self.0.iter_mut().for_each(|child| _ = child.wait());
    }
}

/// This program, with the arguments that it was given.
fn same_command() -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1));
    Ok(command)
}

/// NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own, and they
/// talk over sockets. That shows correctness and nothing of speed. NVIDIA does not support it.
fn allow_shared_gpu(command: &mut Command, rank: usize, one_machine: bool) {
    command.env("NCCL_HOSTID", format!("orthostep-{rank}"));
    command.envs([("NCCL_IB_DISABLE", "1"), ("NCCL_NET", "Socket")]);
    command.envs(one_machine.then_some(("NCCL_SOCKET_IFNAME", "lo")));
}

pub(super) fn was_restarted() -> bool {
    std::env::var_os(RESTARTED).is_some()
}

/// Replaces this process by the same command with NCCL's variables set, because changing the
/// environment of a process that has threads is undefined behaviour. Returns only on failure.
pub(super) fn restart_to_share_gpus(env: &RankEnv) -> Error {
    let exec = |mut command: Command| {
        allow_shared_gpu(command.env(RESTARTED, "1"), env.rank, env.is_on_one_machine());
        cfg_select! {
            unix => std::os::unix::process::CommandExt::exec(&mut command),
            _ => io::ErrorKind::Unsupported.into(),
        }
    };
    Error::driver("restarting to share a GPU", same_command().map_or_else(|error| error, exec))
}

/// Returns the worst of the ranks' exit statuses, or why the run failed.
pub(super) fn spawn_ranks(world_size: usize, share_gpus: bool, time_limit: Duration) -> Result<u8> {
    // A rank that is stopped cannot notice that its launcher has gone, so SIGTERM ends the ranks first.
    let (terminated, failed) = (Arc::default(), |error| Error::driver("handling SIGTERM", error));
    signal_hook::flag::register(SIGTERM, Arc::clone(&terminated)).map_err(failed)?;
    let status = supervise(world_size, share_gpus, time_limit, &terminated);
    if terminated.load(Ordering::Relaxed) {
        signal_hook::low_level::emulate_default_handler(SIGTERM).map_err(failed)?;
    }
    status
}

fn supervise(
    world_size: usize,
    share_gpus: bool,
    time_limit: Duration,
    terminated: &AtomicBool,
) -> Result<u8> {
    let failed = |error| Error::driver("starting the ranks", error);
    let rendezvous = Rendezvous::start(LOOPBACK, 0, world_size, time_limit)?;
    let spawn = |rank: usize| {
        let mut command = same_command()?;
        command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
        command.envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, world_size.to_string())));
        command.env(PORT, rendezvous.port.to_string()).env(LAUNCHED, "1");
        if share_gpus {
            allow_shared_gpu(&mut command, rank, true);
        }
        command.stdin(Stdio::null()).spawn()
    };
    let mut ranks = Children(Vec::new());
    for rank in 0..world_size {
        let child = spawn(rank).map_err(failed);
        ranks.0.push(child.inspect_err(|error| rendezvous.fail(&error.to_string()))?);
    }

    let mut statuses: Vec<Option<u8>> = vec![None; world_size];
    let mut first_failure: Option<Instant> = None;
    // The rendezvous finds a stalled rank after three quarters of the limit.
    let grace = GRACE.min(time_limit / 5);
    while statuses.contains(&None) && first_failure.is_none_or(|when| when.elapsed() < grace) {
        std::thread::sleep(POLL_PERIOD);
        for (rank, child) in ranks.0.iter_mut().enumerate() {
            let Some(status) =
                child.try_wait().map_err(failed)?.filter(|_| statuses[rank].is_none())
            else {
                continue;
            };
            // Status 1 is a failed check, after which a rank exits normally.
            statuses[rank] =
                Some(status.code().filter(|code| (0..=1).contains(code)).unwrap_or(2) as u8);
            if statuses[rank] == Some(2) {
                rendezvous.fail(&format!("rank {rank} has exited ({status})"));
            }
        }
        if terminated.load(Ordering::Relaxed) {
            rendezvous.fail("the launcher has exited (SIGTERM)");
        }
        first_failure = first_failure.or(rendezvous.failure().map(|_| Instant::now()));
    }
    // A busy rank may be killed before it can print the reason, so it is returned here.
    match rendezvous.failure() {
        Some(reason) => Err(Error::Transport(reason)),
        None => Ok(statuses.into_iter().flatten().max().unwrap_or(0)),
    }
}
