//! A process's place among the ranks, as `torchrun`, Slurm or our own launcher describes it.

use crate::inspect::{MAX_RANKS, require};
use crate::{Error, Result};

/// Set by our launcher, which runs the rendezvous itself.
pub(super) const LAUNCHED: &str = "ORTHOSTEP_LAUNCHED";
pub(super) const PORT: &str = "ORTHOSTEP_PORT";
pub(super) const LOOPBACK: &str = "127.0.0.1";
const DEFAULT_MASTER_PORT: usize = 29_500;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankEnv {
    pub rank: usize,
    pub world_size: usize,
    /// Its number among the ranks on its machine.
    pub local_rank: usize,
    pub(super) host: String,
    pub(super) port: u16,
    /// Our own launcher started it, and runs the rendezvous. Otherwise rank 0 does.
    pub own_launcher: bool,
}

impl RankEnv {
    /// `None` if no launcher started this process.
    pub fn from_environment() -> Result<Option<Self>> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(text: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let number = |name: &str| {
            let refuse = |value| Error::option(name, format!("'{value}' is not a whole number"));
            let parse = |value: String| value.parse().map_err(|_| refuse(value.clone()));
            text(name).map(parse).transpose()
        };
        // A batch script has SLURM_PROCID too, but only the tasks of `srun` have a step.
        let names = match (text("RANK").and(text("WORLD_SIZE")), text("SLURM_STEP_NUM_TASKS")) {
            (Some(_), _) => ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
            (None, Some(_)) => ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
            (None, None) => return Ok(None),
        };
        let (rank, world_size): (usize, usize) =
            (number(names[0])?.unwrap_or(0), number(names[1])?.unwrap_or(1));
        let wanted = format!("above {} {rank} and at most {MAX_RANKS}", names[0]);
        require(names[1], world_size, rank < world_size && world_size <= MAX_RANKS, &wanted)?;

        // A job step on one node may be a part of the run, as under `srun -N1 torchrun` on each node.
        let one_machine = world_size == 1
            || number("LOCAL_WORLD_SIZE")? == Some(world_size)
            || (number("SLURM_STEP_NUM_NODES")? == Some(1)
                && number("SLURM_STEP_NUM_TASKS")? == Some(world_size));
        let host = one_machine.then(|| LOOPBACK.into()).or_else(|| text("MASTER_ADDR"));
        let host = host.or_else(|| text("SLURM_STEP_NODELIST").map(|list| first_host(&list)));
        let unset = || Error::option("MASTER_ADDR", "set it to the name of rank 0's machine");
        let host = host.ok_or_else(unset)?;
        // torchrun keeps MASTER_PORT for its own store.
        let usual = number("MASTER_PORT")?.unwrap_or(DEFAULT_MASTER_PORT).saturating_add(1);
        let port = number(PORT)?.unwrap_or(usual);
        let not_a_port = |_| Error::option(PORT, format!("{port} is not a port"));
        let port = u16::try_from(port).map_err(not_a_port)?;
        let local_rank = number(names[2])?.unwrap_or(rank);
        let own_launcher = text(LAUNCHED).is_some();
        Ok(Some(Self { rank, world_size, local_rank, host, port, own_launcher }))
    }

    pub fn is_on_one_machine(&self) -> bool {
        [LOOPBACK, "localhost", "::1"].contains(&self.host.as_str())
    }
}

/// The first host of a Slurm list such as `gpu[03-05,9],login`.
fn first_host(list: &str) -> String {
    let mut host = String::new();
    let mut rest = list;
    while let Some((before, after)) = rest.split_once('[').filter(|it| !it.0.contains(',')) {
        let (choices, after) = after.split_once(']').unwrap_or((after, ""));
        host.extend([before, choices.split([',', '-']).next().unwrap_or(choices)]);
        rest = after;
    }
    host + rest.split(',').next().unwrap_or(rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn env(variables: &str) -> Result<Option<RankEnv>> {
        let pairs: Vec<_> = variables.split(' ').filter_map(|it| it.split_once('=')).collect();
        RankEnv::from_variables(|name| pairs.iter().find(|it| it.0 == name).map(|it| it.1.into()))
    }

    #[test]
    fn launchers_are_understood() {
        let found = |variables: &str| {
            let RankEnv { rank, local_rank, host, port, .. } = env(variables).unwrap().unwrap();
            (rank, local_rank, host, port)
        };
        let two =
            "RANK=9 WORLD_SIZE=16 LOCAL_RANK=1 LOCAL_WORLD_SIZE=8 MASTER_ADDR=a MASTER_PORT=70";
        assert_eq!(found(two), (9, 1, "a".into(), 71));
        let one = "RANK=0 WORLD_SIZE=8 LOCAL_WORLD_SIZE=8 MASTER_ADDR=a ORTHOSTEP_PORT=5";
        assert_eq!(found(one), (0, 0, LOOPBACK.into(), 5));
        let slurm = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1 SLURM_STEP_NODELIST";
        assert_eq!(
            found(&format!("{slurm}=gpu-[03-05,9]b,c[1]")),
            (3, 1, "gpu-03b".into(), 29_501)
        );
        let slurm = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 SLURM_STEP_NODELIST";
        assert_eq!(found(&format!("{slurm}=a,b[1-2]")), (1, 0, "a".into(), 29_501));
    }

    #[test]
    fn a_job_step_on_one_node_is_one_machine_only_if_it_has_every_rank() {
        let host = |variables: &str| {
            env(&format!("SLURM_STEP_NUM_NODES=1 MASTER_ADDR=a {variables}")).unwrap().unwrap().host
        };
        assert_eq!(host("SLURM_STEP_NUM_TASKS=1 RANK=9 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8"), "a");
        assert_eq!(host("SLURM_STEP_NUM_TASKS=8 RANK=9 WORLD_SIZE=16"), "a");
        assert_eq!(host("SLURM_STEP_NUM_TASKS=8 RANK=1 WORLD_SIZE=8"), LOOPBACK);
        assert_eq!(host("SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=1"), LOOPBACK);
    }

    #[test]
    fn a_batch_script_is_not_a_rank_and_nonsense_is_named() {
        assert_eq!(env("SLURM_PROCID=0 SLURM_NTASKS=8"), Ok(None));
        assert!(env("RANK=8 WORLD_SIZE=8").unwrap_err().to_string().contains("WORLD_SIZE"));
        assert!(env("RANK=0 WORLD_SIZE=8").unwrap_err().to_string().contains("MASTER_ADDR"));
    }
}
