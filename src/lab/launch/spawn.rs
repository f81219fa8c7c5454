//! Starts this same command once for each rank, and leaves none of them behind.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::hub::Hub;
use super::seat::{HOSTED, LOOPBACK, PORT};
use crate::{Error, Result};

const POLL_PERIOD: Duration = Duration::from_millis(10);
/// How long the others have to report, once one rank has ended badly.
const GRACE: Duration = Duration::from_secs(10);

/// Kills whichever are still running when it is dropped.
struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill());
        self.0.iter_mut().for_each(|child| _ = child.wait());
    }
}

/// Returns the worst of the ranks' exit statuses, or why the run failed.
pub fn launch(world_size: usize, time_limit: Duration) -> Result<u8> {
    let failed = |error| Error::driver("starting the ranks", error);
    let program = std::env::current_exe().map_err(failed)?;
    let hub = Hub::start(LOOPBACK, 0, world_size, time_limit)?;
    let mut ranks = Ranks(Vec::new());
    for rank in 0..world_size {
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", rank),
            ("WORLD_SIZE", world_size),
            ("LOCAL_WORLD_SIZE", world_size),
            (PORT, hub.port.into()),
            (HOSTED, 1),
        ];
        let mut command = Command::new(&program);
        command.args(std::env::args_os().skip(1)).stdin(Stdio::null());
        let child = command.envs(numbers.map(|(name, number)| (name, number.to_string()))).spawn();
        ranks.0.push(child.map_err(failed).inspect_err(|error| hub.fail(&error.to_string()))?);
    }

    let mut statuses: Vec<Option<u8>> = vec![None; world_size];
    let mut first_failure: Option<Instant> = None;
    while statuses.contains(&None)
        && first_failure.is_none_or(|when| when.elapsed() < GRACE.min(time_limit))
    {
        std::thread::sleep(POLL_PERIOD);
        for (rank, child) in ranks.0.iter_mut().enumerate() {
            let Some(status) =
                child.try_wait().map_err(failed)?.filter(|_| statuses[rank].is_none())
            else {
                continue;
            };
            // 1 is a failed check, which ends in good order.
            statuses[rank] =
                Some(status.code().filter(|code| (0..=1).contains(code)).unwrap_or(2) as u8);
            if statuses[rank] == Some(2) {
                hub.fail(&format!("rank {rank} has exited ({status})"));
                first_failure.get_or_insert_with(Instant::now);
            }
        }
    }
    // Ranks that are deep in their work are killed before they can say why.
    match hub.failure() {
        Some(reason) => Err(Error::Transport(reason)),
        None => Ok(statuses.into_iter().flatten().max().unwrap_or(0)),
    }
}
